from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from rlkit import RandomPolicy, RecordVideo, make_atari, make_env, record_video, run_experiment
from rlkit.cli import eval as command
from rlkit.cli.main import main
from tests.helpers import ROOT, small, table
from tests.toy_envs import Count, Walk


class Brightening(Count):
    """Its picture has odd sides, and is as bright as the episode is old."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    max_path_length = 9

    def render(self):
        assert self.render_mode == "rgb_array"
        return np.full((15, 17, 3), 50 * self.t, np.uint8)


class DrawnWalk(Walk):
    def render(self):
        return self.np_random.integers(256, size=(8, 8, 3), dtype=np.uint8)


def frames(file):
    with av.open(str(file)) as video:
        return [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]


@pytest.mark.parametrize("file", ["a.mp4", "a.gif"])
@pytest.mark.parametrize("env", [Brightening, Brightening()])
def test_a_video_has_a_frame_for_each_state_of_each_episode(env, file):
    result = record_video(RandomPolicy(env), env, file, n_episodes=2)
    assert result["returns"].tolist() == [3, 3]
    assert [frame.mean() for frame in frames(file)] == pytest.approx([0, 50, 100, 150] * 2, abs=3)
    with av.open(file) as video:
        assert video.duration / av.time_base == pytest.approx(0.8)


def test_a_fast_gif_skips_frames_and_keeps_its_pace():
    record_video(RandomPolicy(Count), Brightening, "a.gif", fps=100)
    with Image.open("a.gif") as gif:
        assert (gif.n_frames, gif.info["duration"]) == (2, 20)


def test_an_env_that_cannot_draw_is_named_and_an_older_video_is_kept():
    Path("a.mp4").write_text("older")
    with pytest.raises(ValueError, match="Count cannot be filmed"):
        record_video(RandomPolicy(Count), Count, "a.mp4", max_path_length=9)
    assert [file.read_text() for file in Path().iterdir()] == ["older"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: make_env("InvertedPendulum-v5", width=64, height=48),
        lambda: make_env("mpe/simple_spread-v4"),
        lambda: make_atari("ALE/Pong-v5"),
    ],
    ids=["mujoco", "team", "atari"],
)
def test_simulators_are_filmed_without_a_screen(make, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL"):
        monkeypatch.delenv(name, raising=False)
    env = make()
    (length,) = record_video(RandomPolicy(env), env, "a.mp4", max_path_length=2, seed=0)["lengths"]
    pictures = frames("a.mp4")
    assert len(pictures) == length + 1 and pictures[-1].std() > 5


def test_the_callback_films_now_and_then_and_leaves_training_as_it_was():
    def train(*callbacks):
        return run_experiment(lambda _: small(env=DrawnWalk, n_itr=4).train(callbacks), seed=1)

    filmed = train(RecordVideo(interval=2))
    assert sorted(file.stem for file in filmed.glob("videos/*.mp4")) == ["itr_0", "itr_2", "itr_3"]
    assert table(filmed) == table(train())


def test_eval_films_a_run_and_asks_for_a_display_to_render(capsys, monkeypatch):
    run = str(ROOT / "tests/fixtures/format-1")
    assert main(["eval", run, "--video", "a.gif", "--max-path-length", "3"]) == 0
    assert capsys.readouterr().out.startswith("1 episode without noise")
    assert frames("a.gif")[0].shape == (500, 500, 3)
    monkeypatch.setattr(command, "has_display", lambda: False)
    monkeypatch.delenv("SDL_VIDEODRIVER", raising=False)
    assert main(["eval", run, "--render"]) == 2
    assert "use --video" in capsys.readouterr().err


def test_the_callback_refuses_a_length_of_zero():
    with pytest.raises(ValueError, match="max_path_length"):
        RecordVideo(max_path_length=0)
