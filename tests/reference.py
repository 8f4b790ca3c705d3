"""The local update, written out with torch's own optimisers. Tests hold every path to this one."""

from statistics import fmean

import torch
import torch.nn.functional as F

from fade_flower.core.seeds import seeded_torch
from fade_flower.core.training.attacks import eval_mode, noise_like, pgd
from fade_flower.core.training.norms import norm_momentum


def divergence(attacked, clean):
    p, q = clean.softmax(dim=1), attacked.softmax(dim=1)
    return (p * (p / q).log()).sum(dim=1)


def n_fgsm(module, inputs, labels, attack, seed):
    """Algorithm 1 of de Jorge et al., in L-inf, kept to the valid inputs."""
    noisy = (inputs + 2 * attack.radius * (2 * noise_like(inputs, seed) - 1)).clamp(*attack.bounds)
    with eval_mode(module):
        loss = F.cross_entropy(module(noisy.requires_grad_()), labels)
        [gradient] = torch.autograd.grad(loss, noisy)
    return (noisy.detach() + attack.radius * gradient.sign()).clamp(*attack.bounds)


def plain_update(module, batches, recipe):
    """Train a module, whose last child is its head, on features. Return the mean loss."""
    backbone = module if recipe.head_decay is None else module[:-1]
    head = [] if recipe.head_decay is None else list(module[-1].parameters())
    options = {"lr": recipe.learning_rate, "weight_decay": recipe.weight_decay}
    if "adamw" in recipe.optimiser:
        optimiser = torch.optim.AdamW([{"params": p} for p in backbone.parameters()], **options)
    else:
        optimiser = torch.optim.SGD(backbone.parameters(), momentum=recipe.momentum, **options)
    for weights in head:
        optimiser.add_param_group({"params": weights, "weight_decay": 0})
    anchors = {weights: weights.detach().clone() for weights in module.parameters()}
    module.train()

    def cross_entropy(inputs, labels, seed):
        with seeded_torch(seed, inputs.device):
            outputs = backbone(inputs)
            loss = F.cross_entropy(module[-1](outputs) if head else outputs, labels)
        return loss + recipe.output_decay / 2 * outputs.square().sum() / len(labels), loss.item()

    def objective(features, labels, seed):
        if recipe.objective.name == "trades":
            with eval_mode(module):
                known = module(features)
            adversarial = pgd(module, features, known, recipe.attack, seed=seed, loss=divergence)
            clean, attacked = module(features), module(adversarial)
            loss = F.cross_entropy(clean, labels) + 6 * divergence(attacked, clean).mean()
            return loss, loss.item()
        attack = n_fgsm if recipe.attack.method.name == "n-fgsm" else pgd
        adversarial = attack(module, features, labels, recipe.attack, seed=seed)
        if recipe.objective.name == "adversarial":
            return cross_entropy(adversarial, labels, seed + 1)
        clean, attacked = module(features), module(adversarial)
        p, q, right = clean.softmax(1), attacked.softmax(1), F.one_hot(labels, clean.shape[1])
        boosted = -(q * right).sum(1).log() - (1 - (q * (1 - right)).amax(1)).log()
        loss = (boosted + 5 * divergence(attacked, clean) * (1 - (p * right).sum(1))).mean()
        return loss, loss.item()

    losses = []
    for inputs, labels, seed, _ in batches:
        features = inputs.contiguous()
        optimiser.zero_grad()
        if recipe.clean_share:
            with norm_momentum(module, 0):
                clean, _ = cross_entropy(features, labels, seed + 2)
            (recipe.clean_share * clean).backward()
        attacked, loss = objective(features, labels, seed)
        ((1 - recipe.clean_share) * attacked).backward()
        if recipe.gradient_clip:
            torch.nn.utils.clip_grad_norm_(module.parameters(), recipe.gradient_clip)
        penalty = (recipe.head_decay or 0) * sum(weights.square().sum() for weights in head)
        drift = sum((weights - anchor).square().sum() for weights, anchor in anchors.items())
        (penalty + recipe.proximal_mu / 2 * drift).backward()
        for group in optimiser.param_groups * (recipe.optimiser == "relative-adamw"):
            scale = group["params"][0].square().mean().sqrt().item()
            group["lr"] = recipe.learning_rate * max(scale, 0.02)
        optimiser.step()
        losses.append(loss)
    return fmean(losses)
