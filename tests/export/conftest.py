import shutil

import pytest

from flawline.core.image_io import list_images


@pytest.fixture(scope="session")
def small_demo(demo, tmp_path_factory):
    """The first 12 images of each split of the demo dataset."""
    directory = tmp_path_factory.mktemp("small-demo")
    shutil.copy(demo / "data.yaml", directory)
    for split in ("train", "val"):
        for kind in ("images", "labels"):
            (directory / kind / split).mkdir(parents=True)
        for path in list_images(demo / "images" / split)[:12]:
            shutil.copy(path, directory / "images" / split)
            shutil.copy(demo / "labels" / split / f"{path.stem}.txt", directory / "labels" / split)
    return directory


@pytest.fixture(scope="session")
def run_export(cli, small_demo, demo_weights):
    """Run `flawline export` without INT8."""

    def run_command(output_directory, *options, data=small_demo, weights=demo_weights):
        return cli("export", weights, "--data", data, "--out", output_directory, "--no-int8", *options)

    return run_command


@pytest.fixture(scope="session")
def batched_bundle(run_export, tmp_path_factory):
    """Read-only. It has batch size 4 and Triton's files."""
    directory = tmp_path_factory.mktemp("batched") / "bundle"
    result = run_export(directory, "--batch", 4, "--for", "triton")
    assert result.exit_code == 0, result.output
    return directory
