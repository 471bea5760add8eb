"""transformers' masks as Plans. `interface` describes a mask, and `plan` cuts it up."""
