"""Several ranks of torch.distributed: one stream shared among them, or many jobs dealt out."""
