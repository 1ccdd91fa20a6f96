# The presets of data=text. any_data.yaml explains the sections.

recipe=fast net=pretrained:
  control: true
  net:
    image_size: null
    # Heads on frozen embeddings seldom reach a probability of 0.5 for a rare label, so multilabel uses two fine-tuned
    # members.
    tune: ${end2_if:data.task,multilabel,all,head}
  auxiliary: {source: synthetic, synthetic_rows: 3000, batch_share: 0.2}
  ensemble:
    size: ${end2_if:data.task,multilabel,2,6}
    label_smoothing: ${end2_if:data.task,multilabel,0.02,0.0}
    epochs: null
    steps: 250
    min_epochs: 3
    lr: 0.02
    batch_size: 48
    clip: 1.0
  model:
    epochs: null
    steps: 250
    min_epochs: ${end2_if:net.tune,head,2,3}
    warm_start: ${end2_if:net.tune,head,true,false}
    lr: 0.02
    batch_size: 48
    clip: 1.0
    label_smoothing: 0.02

recipe=fast net=pretrained student_net=null,pretrained,small:
  # A|B takes the English model A, unless the texts are in other languages.
  student_net:
    name: sentence-transformers/all-MiniLM-L6-v2|sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
recipe=fast net=pretrained student_net=null,pretrained:
  # To match heads on frozen embeddings, tuning the top layers is as accurate as tuning all, in half the time.
  student_net:
    tune: ${end2_if:net.tune,head,top,all}
recipe=fast net=pretrained student_net=small:
  student_net: {_target_: words_and_characters}
  # A student this small learns mostly from the teacher's outputs on auxiliary texts. null scales their number.
  auxiliary: {synthetic_rows: null, near_share: 0.7, batch_share: 0.5}
  # A misspelled text gets the teacher's outputs for the original, so typos cost no teacher inference.
  augmentation: {typos: 0.1, targets: clean}
  model: {steps: 700, min_epochs: 16, lr: 0.002, batch_size: 64}
recipe=fast net=pretrained auxiliary=file:
  # Real texts are more informative than synthetic ones, so each is sampled as often as a training text.
  auxiliary: {batch_share: null}
recipe=fast net=pretrained teacher=auto,networks:
  teacher:
    default_backbones: >-
      ${end2_if:data.task,multilabel,
      [sentence-transformers/all-MiniLM-L6-v2|sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2],
      [intfloat/e5-small-v2|sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2,
      sentence-transformers/all-MiniLM-L6-v2|sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2]}
recipe=fast net=pretrained student_net=small teacher=auto,networks:
  # This student has character features, so it can also learn from members that use them.
  teacher:
    default_backbones: >-
      ${end2_if:data.task,multilabel,
      [sentence-transformers/all-MiniLM-L6-v2|sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2],
      [intfloat/e5-small-v2|sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2,
      sentence-transformers/all-MiniLM-L6-v2|sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2,
      characters]}

recipe=fast net=pretrained model=end2_matched,end2_direct:
  model: {knowledge_weight: 16.0, options: {soft_temperature: 4.0}}
recipe=fast net=pretrained student_net=small model=end2_matched,end2_direct:
  model: {knowledge_weight: 4.0}
