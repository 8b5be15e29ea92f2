"""With protobuf 7, reading a strategy raises, and so does every static graph. Run on 1 rank."""

from paddle.distributed import fleet

configs = fleet.DistributedStrategy().amp_configs  # AttributeError: ... no attribute 'label'

assert configs["init_loss_scaling"] > 0
