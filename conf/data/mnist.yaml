name: mnist
_target_: data/named_images
ood_sets: [notmnist|fashionmnist]
