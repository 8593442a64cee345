from meshfit.cli.options import Debug, Json, Profile, Runs, print_json


def predict(
    runs: Runs, profile: Profile = None, as_json: Json = False, debug: Debug = False
) -> None:
    """Predict the runs in a CSV file, and compare with what was measured of them."""
    from meshfit.calibration.commands import predict_runs
    from meshfit.report.forecasts import predictions_json, show_predictions
    from meshfit.report.text import make_console

    found = predict_runs(runs, profile)
    if as_json:
        print_json(predictions_json(found))
    else:
        show_predictions(make_console(), found)
