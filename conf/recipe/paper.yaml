# @package _global_
# The settings are the recipe=paper sections of tuned/<data>.yaml, which also set recipe_source.
recipe: paper
