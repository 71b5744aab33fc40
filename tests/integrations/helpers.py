from lidloop.protocol import control


def _wait_for_checkpoint_presence(broker, expected: bool):
    while bool((overview := broker.call(control.ListGoals(ended=0))).checkpoints) != expected:
        broker.call(control.GetEvents(after=overview.seq, wait=True))
    return overview.checkpoints


def wait_for_checkpoint(broker):
    (checkpoint,) = _wait_for_checkpoint_presence(broker, True)
    return checkpoint


def wait_for_no_checkpoint(broker):
    assert _wait_for_checkpoint_presence(broker, False) == []


def answer_checkpoint(broker, checkpoint, approve, **options):
    broker.call(control.Answer(checkpoint.id, approve, **options))
