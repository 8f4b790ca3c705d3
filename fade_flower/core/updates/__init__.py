"""An update on its way into the model: transforms, sums, and the rules that combine them."""
