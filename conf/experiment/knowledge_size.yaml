# @package _global_
# Does knowledge uncertainty fall as the training set grows?
study: knowledge_size
repeats: 3
# A fixed step count, so that a smaller training set does not also get fewer updates.
ensemble: {size: 10, epochs: null, steps: 900, min_epochs: 1}
model: {epochs: null, steps: 800, min_epochs: 1, label_weight: 0.0}
data: {error_limit: null}
report:
  columns: [error, nll, data_uncertainty, knowledge_uncertainty, entanglement, ood_auroc_knowledge]
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      data.train_size: 150,600,3000
      ensemble.bootstrap: false,true
      model: end2,end2_matched,multi_head,logit_gaussian
