"""FedAvg as a Flower app, for `flwr run`. Run as a script, it uses the older `run_simulation`, which starts faster."""

import os

import torch
import workload
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

client = ClientApp()
server = ServerApp()


def loaded(arrays: ArrayRecord) -> workload.Mlp:
    model = workload.Mlp()
    model.load_state_dict(arrays.to_torch_state_dict())
    return model


@client.train()
def train(message: Message, context: Context) -> Message:
    model = loaded(message.content["arrays"])
    inputs, labels = workload.shard(int(context.node_config["partition-id"]))
    workload.train(model, inputs, labels)
    content = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord({"num-examples": len(labels)})}
    return Message(RecordDict(content), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    torch.manual_seed(workload.SEED)
    strategy = FedAvg(
        fraction_train=workload.PER_ROUND / workload.CLIENTS,
        fraction_evaluate=0.0,
        min_train_nodes=workload.PER_ROUND,
        min_available_nodes=workload.CLIENTS,
    )
    result = strategy.start(
        grid,
        ArrayRecord(workload.Mlp().state_dict()),
        num_rounds=workload.ROUNDS,
        evaluate_fn=lambda _, arrays: MetricRecord({"accuracy": workload.accuracy(loaded(arrays))}),
    )
    workload.report([metrics["accuracy"] for number, metrics in result.evaluate_metrics_serverapp.items() if number])


if __name__ == "__main__":
    from flwr.simulation import run_simulation

    cores = len(os.sched_getaffinity(0))
    backend = {"client_resources": {"num_cpus": 1, "num_gpus": 0}, "init_args": {"num_cpus": cores}}
    run_simulation(server, client, workload.CLIENTS, backend_config=backend)
