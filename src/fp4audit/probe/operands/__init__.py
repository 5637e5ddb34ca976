"""The tensors of linear layers in high precision, for the numbers and for `preview`."""
