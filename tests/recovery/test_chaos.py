from tests.recovery.chaos import API_FAULTS, SHORT_IDLE_TIMEOUT, ChaosRunner
from tests.recovery.simulated_host import requires_suspend


@requires_suspend
def test_team_goals_complete_under_random_faults(broker, project):
    broker.stop()
    broker.environment |= SHORT_IDLE_TIMEOUT
    runner = ChaosRunner(broker.start(), project, seed=1)
    runner.run(fault_count=20)
    assert runner.counts["kill -9"] and runner.counts["suspend"] and runner.counts.keys() & API_FAULTS.keys()
    assert runner.counts["summaries"]
