"""Network architectures. A network is any `nn.Module` that is built as `Net(input_shape, output_size, **config)`.

Shapes use B for the rows of a batch, R for batched models, F for input features and O for outputs.
"""
