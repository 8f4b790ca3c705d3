"""The options of training that make no sense together, each with its remedy."""

from collections.abc import Iterator

from fade_flower.core.options.client import ClientOptions
from fade_flower.core.options.values import AUTO


def training_clashes(options: ClientOptions) -> Iterator[str]:
    if options.local_epochs and options.local_steps.least < options.local_steps.most:
        yield "local-epochs: it replaces local-steps, so a range of steps would have no effect"
    if options.attack_on == "pixels":
        for key in ("feature-epsilon", "feature-step-size"):
            if options.written()[key] != AUTO:
                yield f"{key}: with attack-on = 'pixels', no features are attacked. Leave it out"
    if options.proximal_mu * options.learning_rate >= 1:
        yield (
            "proximal-mu: times learning-rate it must be below 1, "
            "or each step overshoots the server's weights"
        )
    for key in ("epsilon", "train-epsilon", "attack-step-size") * (options.threat == "linf"):
        if (size := getattr(options, key.replace("-", "_")) or 0) > 1:
            yield (
                f"{key}: pixels lie in [0, 1], so in L-inf it cannot be over 1. Set threat to "
                f"'l2', or did you mean {size:g}/255?"
            )
    if (loss := options.module_loss) != "head" and options.attack_on != "pixels":
        yield f"attack-on: with module-loss = {loss!r} the whole model runs, so choose 'pixels'"
    for key in ("head-decay", "output-decay") * (loss == "model"):
        if options.written()[key] not in (AUTO, 0):
            yield f"{key}: with module-loss = 'model' there are no heads. Leave it out"
    if options.epsilon_delay and options.epsilon_delay + options.epsilon_ramp > 1:
        yield "epsilon-delay: with epsilon-ramp it is over 1, so the radius would never be whole"
    usual = type(options).model_fields["learning_rate_decay"].default
    if options.learning_rate_schedule != "linear" and options.learning_rate_decay != usual:
        yield "learning-rate-decay: only the 'linear' schedule uses it. Leave it out"
    usual = type(options).model_fields["final_attack_share"].default
    if options.final_attack_share != usual and not options.final_attack_steps:
        yield "final-attack-share: it has no meaning without final-attack-steps"
