import runpy

from tests.hub import require_hub_model


def test_example_fine_tunes_pretrained_classifier_on_real_text(monkeypatch, request):
    name = require_hub_model("sentence-transformers/all-MiniLM-L6-v2", monkeypatch)
    main = runpy.run_path(str(request.config.rootpath / "examples/text_classifier.py"))["main"]
    options = ["--examples=120", "--max-tokens=10", "--epochs=2", "--lr=4e-4", "--pgd-steps=3"]
    standard, smart = main([f"--model={name}", *options])
    # The run is too short to rank the two methods.
    for report in (standard, smart):
        majority_rate = report.labels.bincount().max() / len(report.labels)
        assert report.clean_accuracy > majority_rate + 0.15
        assert report.robust_accuracy < report.clean_accuracy
