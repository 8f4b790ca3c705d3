"""Cutting, planning, training and testing one model. It needs torch, and no Flower."""
