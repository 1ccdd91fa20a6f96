# The presets of data=photos. any_data.yaml explains the sections.

recipe=fast:
  augmentation: {flip: true, shift: 24, zoom: 1.6, views: 3}
  auxiliary: {source: synthetic, synthetic_rows: 300, batch_share: 0.25}
  evaluation: {shift_rows: 200}

recipe=fast net=pretrained:
  control: true
  net: {image_size: 126}  # nine of DINOv2's patches
  ensemble: {size: 3, steps: 80, min_epochs: 4, lr: 0.005}
  model:
    # The default student is initialized from a member, and needs few steps. Any other backbone needs many more.
    steps: ${end2_if:net.name+student_net.name,facebook/dinov2-small,30,400}
    min_epochs: ${end2_if:net.name+student_net.name,facebook/dinov2-small,2,6}
    lr: ${end2_if:net.name+student_net.name,facebook/dinov2-small,0.002,0.005}
recipe=fast net=pretrained student_net=null,pretrained:
  # Fine-tuning the lower layers on a few hundred photos overfits, and fails under distribution shift.
  student_net: {name: facebook/dinov2-small, tune: top}
net=pretrained teacher=auto,networks:
  teacher:
    default_backbones:
      - facebook/dinov2-small:top
      - facebook/dinov2-small:head
      - timm/mobilenetv4_conv_small.e2400_r224_in1k:top

student_net=small:
  student_net: {name: timm/mobilenetv4_conv_small.e2400_r224_in1k, tune: top, image_size: 192}
recipe=fast student_net=small:
  # It needs many more views than the teacher can label within the time budget.
  augmentation: {targets: clean}
  model: {steps: 400, min_epochs: 12, lr: 0.005}
recipe=fast net=pretrained model=end2_matched,end2_direct:
  model: {options: {soft_temperature: 3.0}}
