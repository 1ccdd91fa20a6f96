# The presets of data=cifar10. any_data.yaml explains the sections.

recipe=fast:
  # On a narrow network, fresh views labelled by every member gained 0.4 points for three times the student's cost.
  # Fresh views labelled by one member, blended images, and images perturbed towards disagreement gained nothing.
  augmentation: {flip: true, shift: 2, views: 6}
  auxiliary: {batch_share: 0.15}
  temperature: {annealed_initial: 3.0, hold_until: 0.33, reach_one_at: 0.67}

recipe=fast net=resnet18:
  augmentation: {shift: 4, views: 50}

recipe=fast model=end:
  temperature: {initial: 2.5}

recipe=fast model=multi_head:
  temperature: {initial: 2.5}

recipe=fast model=logit_gaussian:
  model: {options: {soft_temperature: 3.0}}

recipe=fast model=end2:
  temperature: {schedule: annealed, initial: 3.0}

recipe=fast model=end2,end2_proxy,end2_matched,end2_direct:
  # The softened term lowers the NLL, and ranks knowledge uncertainty more as the teacher does.
  model: {options: {soft_temperature: 3.0}}

recipe=fast model=end2_proxy:
  model: {options: {predict_with_offset: false}}

# The budget and the labels name no model, so that a custom method gets them too.
recipe=fast net=convnet:
  model:
    # A student improves for many more epochs than its control. These should take 90 minutes with bf16 hardware.
    epochs: 18
    # Briefly trained members underfit the labels, and so would a student that is trained only on their outputs.
    label_weight: 3.0
    # This rate and the next come from one search, equal for every method, on a narrow network. See docs/results.md.
    lr: 0.008

recipe=fast net=convnet model=end2,individual,evidential:
  model: {lr: 0.003}

recipe=fast net=convnet model=individual:
  # As many steps as a student, whose epochs also cover auxiliary images.
  model: {epochs: 21}

recipe=gpu,gpu_large:
  recipe_source: the CIFAR-10 speed runs of Jordan (2024)
  augmentation: {flip: true, shift: 2, views: 6}
  # This share of 48,000 training images divides an epoch into equal batches, so one compiled step serves all.
  auxiliary: {batch_share: 0.2}
  temperature: {annealed_initial: 3.0, hold_until: 0.33, reach_one_at: 0.67}
  ensemble: {size: 100, epochs: 10, lr: 0.034, batch_size: 1000, optimizer: muon, schedule: linear, weight_decay: 0.0, clip: null}
  model: {epochs: 100, lr: 0.017, batch_size: 1000, optimizer: muon, schedule: linear, weight_decay: 0.0}

recipe=gpu_large:
  augmentation: {shift: 4, cutout: 12}
  ensemble: {size: 8, epochs: 40}
  model: {epochs: 150}

recipe=gpu_large net=speedrun:
  net: {widths: [128, 384, 512], residual: true}

# The methods that a sampled teacher does not bias.
recipe=gpu,gpu_large model=end,end2,end2_matched,end2_direct:
  teacher: {sample_size: 4}
  model:
    mixup: ${end2_if:teacher.sample_size,null,0.0,0.5}

recipe=gpu,gpu_large model=end,multi_head:
  temperature: {initial: 2.5}

recipe=gpu,gpu_large model=end2:
  temperature: {schedule: annealed, initial: 3.0}

recipe=gpu,gpu_large model=end2,end2_proxy,end2_matched,end2_direct,logit_gaussian:
  model: {options: {soft_temperature: 2.0}}

recipe=gpu,gpu_large model=end2_proxy:
  model: {options: {predict_with_offset: false}}

recipe=gpu,gpu_large model=individual:
  model: {mixup: 0.5}

recipe=paper net=vgg16:
  recipe_source: Liiv, Lennelöv and Norén (2021)
  data: {scaling: range, validation_size: 0}
  augmentation: {flip: true, shift: 4, rotation: 15, targets: clean}
  student_net: {dropout: 0.3}
  ensemble: {size: 100, epochs: 45, lr: 0.01, batch_size: 128, optimizer: adam, schedule: triangle, weight_decay: 0.0, clip: null}
  model: {epochs: 90, lr: 0.01, batch_size: 128, optimizer: adam, schedule: triangle, weight_decay: 0.0, clip: null, smoothing: 1.0e-4}

recipe=paper:
  temperature: {annealed_initial: 10.0, hold_until: 0.3333, reach_one_at: 0.6667}

recipe=paper model=end:
  temperature: {initial: 2.5}

recipe=paper model=end2:
  temperature: {schedule: annealed, initial: 10.0}

recipe=paper model=individual:
  student_net: {dropout: 0.5}
  model: {epochs: 45}

recipe=paper model=prior_network:
  model: {epochs: 45, lr: 0.005}
