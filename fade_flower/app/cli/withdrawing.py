"""`fade withdraw`."""

from pathlib import Path

from fade_flower.app import api
from fade_flower.app.data.cache import forget_images
from fade_flower.app.launch.checking import check_code
from fade_flower.app.runs import withdrawal
from fade_flower.app.runs.folder import RunFolder
from fade_flower.core.files import check_unused
from fade_flower.federation.settings import Settings


def withdraw(
    source: RunFolder,
    clients: str,
    out: Path,
    *,
    nodes: int | None,
    runtime: str,
    fleet: Path | None,
) -> None:
    api.checked_place(nodes, runtime, fleet)
    before, target = source.read_settings(), RunFolder(out)
    check_unused(target.path)
    settings = Settings.read(
        before.written() | {"withdrawn": f"{before.withdrawn} {clients}".strip()}
    )
    gone = settings.withdrawn_clients
    check_code(source, before)
    with source.held():
        first = withdrawal.first_round_of(source, gone)
        clean = withdrawal.last_clean_round(source, first)
        with target.held():
            source.write_settings(settings)
            withdrawal.delete_state(source, gone)
            withdrawal.branch(source, target, settings, clean)
        _forget_examples(source, settings)

    rounds = settings.num_server_rounds
    if settings.is_private:
        print("A private run keeps no record of who trained. If both models are released, their")
        print("epsilons add up for the clients that stay.")
    else:
        print(f"First sampled in round {first}." if first else "Never sampled.")
    print(f"Training {rounds - clean} of {rounds} rounds again, without: {settings.withdrawn}.")
    if first:
        print(f"The model and checkpoints in {source.path} may hold their work. Delete them after.")
    api.run(settings.written(), out=out, resume=True, nodes=nodes, runtime=runtime, fleet=fleet)


def _forget_examples(source: RunFolder, settings: Settings) -> None:
    """Delete the decoded images, and write the first run's report anew, since it quotes some."""
    if not (settings.has_own_images and settings.data_place):
        return
    forget_images(Path(settings.data_place))
    if source.report.exists():
        from fade_flower.app.report.run import write_run_report  # Nothing else needs Matplotlib.

        source.report.unlink()
        write_run_report(source)
