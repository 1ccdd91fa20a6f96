"""The HTTP service of `end2 serve`. It does not import torch unless the model is a bundle.

`server.py` receives a request, and `handler.py` converts its body to the body of the response.
"""
