"""Texts and photos: their readers and input kinds, and the pretrained networks and teachers that process them."""
