_target_: lora
name: distilbert/distilgpt2
rank: 8
max_tokens: 128
