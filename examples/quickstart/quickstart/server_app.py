import torch
from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp

import fade_flower as fade
from quickstart.task import Net, load_images

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config, model, test_set = context.run_config, Net(), load_images(context, "client-0/test")

    def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord:
        model.load_state_dict(arrays.to_torch_state_dict())
        score = fade.evaluate(model, test_set, epsilon=0.1, steps=10, samples=100, checks=False)
        return MetricRecord({"clean": score.clean_accuracy, "robust": score.robust_accuracy})

    layers, recipe = fade.cut(model, torch.rand(1, 1, 28, 28)), fade.Recipe(epsilon=0.1)
    strategy = fade.strategy(str(config["method"]), layers, recipe, budgets=config["budgets"])
    result = strategy.start(
        grid=grid,
        initial_arrays=ArrayRecord(model.state_dict()),
        num_rounds=int(config["num-server-rounds"]),
        evaluate_fn=evaluate,
    )
    torch.save(result.arrays.to_torch_state_dict(), f"{config['folder']}/final_model.pt")
