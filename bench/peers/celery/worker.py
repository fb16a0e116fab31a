"""A worker. Its arguments are those of `celery worker`."""

import sys

from celery.signals import worker_ready
from celery.worker.consumer import Consumer

from tasks import app


@worker_ready.connect
def report_ready(**_: object) -> None:
    print("is ready", file=sys.__stderr__, flush=True)


# The DelayedDelivery bootstep would leave 28 queues on the broker, which no task here uses.
Consumer.Blueprint.default_steps.remove("celery.worker.consumer.delayed_delivery:DelayedDelivery")

app.worker_main(
    ["worker", "--without-gossip", "--without-mingle", "--without-heartbeat", *sys.argv[1:]]
)
