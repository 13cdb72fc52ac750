"""What the notebook and the ranks both speak: messages, pickles and the files that carry large ones.

Importing this package does not import torch.
"""
