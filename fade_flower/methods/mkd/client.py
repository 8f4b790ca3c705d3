"""A client's round under FedMKD."""

import threading
from itertools import islice, takewhile

from fade_flower.core.data.samples import Samples
from fade_flower.core.models.architecture import Tensors, under
from fade_flower.core.seeds import draw_seed, rng
from fade_flower.core.training.job import Job
from fade_flower.core.training.local import Trained, Trainer
from fade_flower.methods.mkd import byol
from fade_flower.methods.mkd.views import view_pairs

ONLINE = "online/"


class ByolTrainer(Trainer):
    def train(self, job: Job, shard: Samples, tensors: Tensors, stop: threading.Event) -> Trained:
        """Train the client's online network by BYOL.

        What was sent is the target. The online network is the client's own, and starts as the
        target.
        """
        options, device, parts = self.options, self.device, job.parts(self.architecture)
        draws = rng(options.seed, "views", job.server_round, job.client)
        target = byol.network(parts, tensors, device)
        online = byol.network(parts, under(ONLINE, tensors) or tensors, device)
        predictor = byol.predictor_from(tensors, seed := draw_seed(draws), device)
        tensors.clear()

        pairs = view_pairs(shard, options.batch_size, draws, device)
        pairs = islice(pairs, job.local_steps(options, len(shard)))
        pairs = takewhile(lambda _: not stop.is_set(), pairs)
        loss = byol.train(online, predictor, target, pairs, job.recipe, seed)
        trained = byol.tensors_of(online)
        uploads = {
            name: trained[name] for name in job.uploads(self.architecture, options.sharing.norms)
        }
        kept = {ONLINE + name: t for name, t in trained.items()}
        kept |= byol.tensors_of(predictor, byol.PREDICTOR)
        return Trained(uploads, len(shard), max(0, loss), kept=kept)
