from meshfit.cli import options
from meshfit.cli.options import Debug, Json, Profile, Runs, print_json


def predict(
    runs: Runs,
    profile: Profile = None,
    plan: options.RunPlan = None,
    model: options.RunModel = None,
    revision: options.RunRevision = None,
    device: options.RunDevice = None,
    settings: options.RunSettings = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Predict runs from their settings, and compare with what was measured of them."""
    from meshfit.calibration.commands import predict_runs
    from meshfit.calibration.logs.given import Given
    from meshfit.report.forecasts import predictions_json, show_predictions
    from meshfit.report.text import make_console

    found = predict_runs(runs, profile, Given.of(plan, model, device, settings or (), revision))
    if as_json:
        print_json(predictions_json(found))
    else:
        show_predictions(make_console(), found)
