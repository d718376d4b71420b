"""The converter's own forward pass, which has gradients."""
