_target_: end2_lightning.teachers.trees.Trees
