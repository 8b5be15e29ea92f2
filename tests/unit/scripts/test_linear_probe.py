"""A script's Linear layers are excused from summing in fp32 only where they gather the batch."""

from ampcheck.launch import Job, open_launcher
from ampcheck.scripts.observed import trainings_in
from ampcheck.scripts.orders import ScriptOrders

SCRIPT = """
import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0, 1], dim_names=["dp"])
for is_legacy in (True, False):
    paddle.set_flags({"FLAGS_use_legacy_linear": is_legacy})
    network = dist.shard_layer(paddle.nn.Sequential(paddle.nn.Linear(8, 32)), mesh)
    optimizer = paddle.optimizer.AdamW(parameters=network.parameters())
    paddle.amp.decorate(network, optimizer, "O2", "bfloat16", master_grad=True)
    x = dist.shard_tensor(paddle.randn([16, 8]), mesh, [dist.Shard(0)])
    with paddle.amp.auto_cast(level="O2", dtype="bfloat16"):
        loss = network(x).astype("float32").square().mean()
    loss.backward()
    optimizer.step()
"""


def test_the_exemption_follows_the_probe(tmp_path, paddle_of_the_patches):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    orders = ScriptOrders("script", steps=2, seed=0, scratch=str(tmp_path))
    payload = {"argv": [bytes(script)], "emulate": True, "orders": orders}
    job = Job("ampcheck.scripts.on_rank:run", payload, 2, tmp_path / "logs", is_script=True)
    with open_launcher("cpu", "fork") as launcher:
        records = launcher.run(job)
    exempt = [seen.trace.ranks[0].probes.whole_batch for seen in trainings_in(records).values()]
    assert exempt == [[], ["0"]]
