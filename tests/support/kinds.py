"""One synthetic room, saved in 28 layouts of capture, each with the source of its convention.

    python -m tests.support.kinds OUT

Each kind is a folder OUT/KIND, with OUT/KIND.truth.json beside it:

    open       what a user would hand to `merge3d scenes add`, relative to OUT
    frames     how many views the capture has
    a, b       a frame's index and a pixel [u, v] of its colour image (centres at whole numbers)
    metres     the true distance between the surfaces at a and b
    a_again    where the surface at a is seen in b's frame: its distance from a is 0
    stated     whether the files hold all that is needed for metres. If not, the right
               result is views with no metres and a stated cause, and `metres` shows the size of the error

There are 6 frames of 160x120. A kind whose camera is fixed by its data set, or whose reader
assumes 640x480, has its real size, so that the error is the one a user would meet.
Poses are camera-to-world with x right, y down and z forward, and depth is a 16-bit PNG in
millimetres along z, unless a kind says otherwise. "GL" is x right, y up and z backward.

Numbers that are easily misread

seven-scenes-raw    Colour and depth come from two sensors: focal 525 and 585, 25 mm apart. The pose
                    is the depth sensor's. nianticlabs/ace, datasets/setup_7scenes.py;
                    vislearn/LessMore#13.
eth3d               TUM's layout at 739x458, with "fx fy cx cy" on one line of calibration.txt.
                    ETH3D/badslam, libvis/src/libvis/rgbd_video_io_tum_dataset.h.
bonn                TUM's layout, but groundtruth.txt holds the markers' pose G. The camera's is
                    inv(A) G A M, with the A and M of the data set's page (M made rigid here).
                    PRBonn/refusion#14. Nothing in the folder says so.
tum-own-720p        TUM's layout from a 1280x720 camera, with no intrinsics anywhere. TUM's format
                    has no place for them; people keep them in their SLAM program's settings.
ns-metres-stated    transforms.json (GL, pixel centres at halves) with float .npy depth in metres,
                    and "depth_unit_scale_factor": 1. That is the name of nerfstudio's option
                    (docs/quickstart/data_conventions.md), which some exporters put in the file.
ns-metres           The same with no such key: the user passes the option on the command line, as in
                    escontra/gauss_gym, gaussian_splatting/uli_scenes.sh.
ns-sfm-depth        `ns-process-data images --use-sfm-depth`: poses and sparse depth share COLMAP's
                    arbitrary unit, and frames have colmap_im_id. nerfstudio,
                    process_data/colmap_utils.py, create_sfm_depth. Here a unit is 0.4 m.
ngp-fisheye         instant-ngp marks an equidistant lens with "is_fisheye": true and has no
                    camera_model. Its scripts/colmap2nerf.py.
ours-gl             The product's own cameras.json, given GL matrices: a usual slip
                    (dazinovic/neural-rgbd-surface-reconstruction#9).

Variants of known layouts

open3d              color/, depth/, intrinsic.json (a column-major matrix) and scene/trajectory.log
                    (three numbers, then four rows). cvg/nice-slam, src/utils/datasets.py, Azure.
scannet-npy         ScanNet with depth/N.npy, in millimetres. No report: docs/captures.md allows .npy.
tum-pose-txt        TUM with pose.txt for groundtruth.txt. cvg/nice-slam, the same file, TUM_RGBD.

Other pictures beside the views

scanner-app         3D Scanner App: frame_N.jpg, frame_N.json (row-major cameraPoseARFrame, GL, and
                    intrinsics), small depth_N.png, and 8-bit conf_N.png of 0, 1 or 2.
                    laanlabs/3dScannerApp_samples, chair_scan/.
polycam             Raw export: thumbnail.jpg and keyframes/{images,cameras,depth,confidence}. A
                    camera has t_00 to t_23 (GL). PolyCam/polyform, README.md.
rs-convert          RealSense's converter names each PNG by its stream and that stream's own time, and
                    paints depth in 8-bit colour. There are no poses. librealsense,
                    tools/convert/converters/converter-png.hpp; its #2848.

Apps, data sets and other variants

stray               rgb.mp4, depth/, confidence/, camera_matrix.csv and odometry.csv (position, then
                    a quaternion with w last). strayrobots/scanner, docs/format.md; its
                    OdometryEncoder.swift has already turned ARKit's axes to y down, z forward.
record3d            rgb/N.jpg, depth/N.exr (float metres in R) and metadata.json: K column-major,
                    poses as qx qy qz qw x y z (GL). marek-simonik/record3d#53 and #67; nerfstudio,
                    process_data/record3d_utils.py.
arkitscenes         lowres_wide/, lowres_depth/, a .pincam a frame (w h fx fy cx cy), and
                    lowres_wide.traj: time, axis-angle and translation, world-to-camera.
                    apple/ARKitScenes, threedod/benchmark_scripts/utils/tenFpsDataLoader.py.
replica             results/{frameN.jpg,depthN.png} at 6553.5 a metre, traj.txt with 16 numbers a line,
                    and cam_params.json above. cvg/nice-slam, the same file, Replica; its #108.
posed-images        ScanNet as mmdetection3d unpacks it: N.jpg, N.png, N.txt and intrinsic.txt in one
                    folder. Its data/scannet/extract_posed_images.py; facebookresearch/locate-3d#10.
scannet-25k         scannet_frames_25k, ScanNet's own small download, has intrinsics_color.txt beside
                    color/. So its loaders read it, such as those of xuxw98/Online3D, data/scannet-sv.
ours-npy            The product's folder with depth/N.npy, which docs/captures.md allows.
ns-exr              transforms.json with float EXR depth in metres. omniobject3d/OmniObject3D#8.
ns-split            transforms_train.json and no transforms.json, as in NeRF's Blender scenes.
ns-missing-frame    transforms.json lists a picture that was deleted. instant-ngp, data/nerf/fox.
ns-simple-pinhole   camera_model is COLMAP's SIMPLE_PINHOLE, which nerfstudio takes as perspective
                    (cameras/cameras.py, CAMERA_MODEL_TO_TYPE).
nerfcapture         The app's offline export: images/N (no suffix in the file), and images/N.depth.png
                    that is 8-bit RGBA and useless. jc211/NeRFCapture#17. The views are still good.
zipped              A nerfstudio capture in the .zip that phone apps share.
"""  # noqa: E501

import json
import shutil
import struct
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

COUNT = 6
WALLS = np.array([[-2.5, -2.0, 0.0], [2.5, 2.0, 2.6]])
FURNITURE = np.array([[[0.9, 1.0, 0.0], [1.9, 1.7, 0.75]], [[-1.2, 1.5, 0.0], [-0.5, 2.0, 1.8]]])
TO_GL = np.diag([1.0, -1, -1, 1])
SPOT_A, SPOT_B = (0.78, 0.22), (0.85, 0.3)  # shares of the first frame, and of the last
COLMAP_UNIT = 0.4
KINDS = {}


@dataclass(frozen=True)
class Lens:
    w: int = 160
    h: int = 120
    fx: float = 130.0
    fy: float = 130.0
    cx: float = 79.5
    cy: float = 59.5
    fisheye: bool = False

    def sized(self, w, h):
        x, y = w / self.w, h / self.h
        cx, cy = (self.cx + 0.5) * x - 0.5, (self.cy + 0.5) * y - 0.5
        return replace(self, w=w, h=h, fx=self.fx * x, fy=self.fy * y, cx=cx, cy=cy)

    def rays(self, u, v):
        """With z = 1."""
        x, y = (u - self.cx) / self.fx, (v - self.cy) / self.fy
        if self.fisheye:
            angle = np.maximum(np.hypot(x, y), 1e-9)
            x, y = x * np.tan(angle) / angle, y * np.tan(angle) / angle
        return np.stack([x, y, np.ones_like(x)], -1)

    def pixel(self, point):
        x, y = point[:2] / point[2]
        bend = np.arctan(np.hypot(x, y)) / np.hypot(x, y) if self.fisheye else 1
        return [self.cx + self.fx * x * bend, self.cy + self.fy * y * bend]

    def matrix(self, side=3):
        k = np.eye(side)
        k[0, 0], k[1, 1], k[0, 2], k[1, 2] = self.fx, self.fy, self.cx, self.cy
        return k


SMALL = Lens()
KINECT = Lens(640, 480, 525, 525, 319.5, 239.5)


def walk():
    for step in np.linspace(0, 1, COUNT):
        yaw, pitch = 1.75 - 0.45 * step, -0.25 + 0.1 * step
        ahead = np.array([np.cos(yaw) * np.cos(pitch), np.sin(yaw) * np.cos(pitch), np.sin(pitch)])
        right = np.cross(ahead, [0.06 * step, 0, 1])
        right /= np.linalg.norm(right)
        pose = np.eye(4)
        pose[:3] = np.c_[right, np.cross(ahead, right), ahead, [-0.6 + step, -1.2, 1.4 + step / 5]]
        yield pose


POSES = list(walk())


def cast(lens, pose, u, v):
    """The depth along z, and the world point, at some pixels."""
    rays, eye = lens.rays(np.asarray(u, float), np.asarray(v, float)) @ pose[:3, :3].T, pose[:3, 3]
    rays = np.where(np.abs(rays) < 1e-12, 1e-12, rays)
    z = np.maximum(*((side - eye) / rays for side in WALLS)).min(-1)
    for box in FURNITURE:
        crossings = [(side - eye) / rays for side in box]
        enter, leave = np.minimum(*crossings).max(-1), np.maximum(*crossings).min(-1)
        z = np.where((enter > 0) & (enter < leave), np.minimum(z, enter), z)
    return z, eye + z[..., None] * rays


def view(lens, pose):
    return cast(lens, pose, *np.meshgrid(np.arange(lens.w), np.arange(lens.h)))


def at(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def picture(lens, pose):
    tiles = np.floor(view(lens, pose)[1] / 0.37 + 0.11)
    shades = np.sin(tiles @ [[1.3, 2.9, 0.7], [2.1, 0.4, 3.7], [0.6, 1.9, 2.3]])
    return Image.fromarray((140 + 90 * shades).astype(np.uint8))


def colour(path, lens, pose):
    picture(lens, pose).save(at(path))


def depth(path, lens, pose, per_metre=1000.0):
    values = view(lens, pose)[0] * per_metre
    if path.suffix == ".npy":
        np.save(at(path), values.astype(np.float32))
    elif path.suffix == ".exr":
        at(path).write_bytes(exr(values))
    else:
        Image.fromarray(values.round().astype(np.uint16)).save(at(path))


def exr(values):
    """Uncompressed scan lines of one float channel, R."""
    h, w = values.shape
    window = struct.pack("<4i", 0, 0, w - 1, h - 1)
    head = struct.pack("<2i", 20000630, 2)
    for name, sort, value in [
        ("channels", "chlist", b"R\0" + struct.pack("<4i", 2, 0, 1, 1) + b"\0"),
        ("compression", "compression", b"\0"),
        ("dataWindow", "box2i", window),
        ("displayWindow", "box2i", window),
        ("lineOrder", "lineOrder", b"\0"),
        ("pixelAspectRatio", "float", struct.pack("<f", 1)),
        ("screenWindowCenter", "v2f", bytes(8)),
        ("screenWindowWidth", "float", struct.pack("<f", 1)),
    ]:
        head += f"{name}\0{sort}\0".encode() + struct.pack("<i", len(value)) + value
    starts = len(head) + 1 + 8 * h + np.arange(h) * (8 + 4 * w)
    lines = (struct.pack("<2i", y, 4 * w) + values[y].astype("<f4").tobytes() for y in range(h))
    return head + b"\0" + starts.astype("<u8").tobytes() + b"".join(lines)


def confidence(path, lens, value):
    Image.new("L", (lens.w, lens.h), value).save(at(path))


def words(values, between=" "):
    return between.join(f"{value:.6f}" for value in np.ravel(values))


def table(path, rows, between=" "):
    at(path).write_text("".join(words(row, between) + "\n" for row in rows))


def dump(path, value):
    at(path).write_text(json.dumps(value, indent=1, default=lambda array: array.tolist()))


def axis_angle(pose):
    r = pose[:3, :3]
    axis = np.array([r[2, 1] - r[1, 2], r[0, 2] - r[2, 0], r[1, 0] - r[0, 1]])
    return axis / np.linalg.norm(axis), np.arctan2(np.linalg.norm(axis), np.trace(r) - 1)


def quaternion(pose):
    axis, angle = axis_angle(pose)
    return [*axis * np.sin(angle / 2), np.cos(angle / 2)]


def kind(name, stated=True, below=""):
    """Registers a writer, which returns its colour frames' lens if that is not the small one."""

    def register(write):
        KINDS[name] = write, stated, below
        return write

    return register


# frame-N.* folders


def numbered(folder, lens, depth_lens, suffix, depth_poses=POSES):
    for i, (pose, depth_pose) in enumerate(zip(POSES, depth_poses, strict=False)):
        colour(folder / f"frame-{i:06}.color.{suffix}", lens, pose)
        depth(folder / f"frame-{i:06}.depth.png", depth_lens, depth_pose)
        table(folder / f"frame-{i:06}.pose.txt", depth_pose)
    return lens


@kind("seven-scenes-raw")
def _(out):
    beside = np.eye(4)
    beside[0, 3] = -0.025
    lenses = (Lens(640, 480, focal, focal, 320, 240) for focal in (525, 585))
    return numbered(out, *lenses, "png", [pose @ beside for pose in POSES])


# TUM's layout


def tum(out, lens, per_metre=5000, logged=POSES, log="groundtruth.txt"):
    times = [f"{1700000000 + i / 2:.6f}" for i in range(COUNT)]
    for time, pose in zip(times, POSES, strict=False):
        colour(out / f"rgb/{time}.png", lens, pose)
        depth(out / f"depth/{time}.png", lens, pose, per_metre)
    for stream in "rgb", "depth":
        (out / f"{stream}.txt").write_text("".join(f"{t} {stream}/{t}.png\n" for t in times))
    rows = (
        f"{t} {words([*p[:3, 3], *quaternion(p)])}\n" for t, p in zip(times, logged, strict=False)
    )
    (out / log).write_text("# timestamp tx ty tz qx qy qz qw\n" + "".join(rows))
    return lens


@kind("eth3d")
def _(out):
    lens = Lens(739, 458, 726.3, 726.3, 354.6, 186.5)
    table(out / "calibration.txt", [[lens.fx, lens.fy, lens.cx, lens.cy]])
    return tum(out, lens)


@kind("bonn", stated=False)
def _(out):
    swap = np.array([[-1.0, 0, 0, 0], [0, 0, 1, 0], [0, 1, 0, 0], [0, 0, 0, 1]])
    left, _, right = np.linalg.svd(
        [[1.0157, 0.1828, -0.2389], [0.0009, -0.8431, -0.6413], [-0.3009, 0.6147, -0.8085]]
    )
    markers = np.eye(4)
    markers[:3] = np.c_[left @ right, [0.0113, -0.0098, 0.0111]]
    logged = [swap @ pose @ np.linalg.inv(swap @ markers) for pose in POSES]
    return tum(out, Lens(640, 480, 542.8, 542.6, 315.6, 237.8), logged=logged)


kind("tum-own-720p", False)(lambda out: tum(out, Lens(1280, 720, 910, 910, 639.5, 359.5)))
kind("tum-pose-txt")(lambda out: tum(out, KINECT, log="pose.txt"))


# transforms.json


def transforms(out, lens=SMALL, suffix="png", per_metre=1000, unit=1, file="transforms", **more):
    frames = []
    for i, pose in enumerate(POSES, 1):
        names = f"images/frame_{i:05}.png", f"depths/frame_{i:05}.{suffix}"
        colour(out / names[0], lens, pose)
        depth(out / names[1], lens, pose, per_metre)
        matrix = pose @ TO_GL
        matrix[:3, 3] /= unit
        key = "depth_path" if lens.fisheye else "depth_file_path"
        frames.append({"file_path": names[0], key: names[1], "transform_matrix": matrix})
        if unit != 1:
            frames[-1]["colmap_im_id"] = i
    shared = {"w": lens.w, "h": lens.h, "fl_x": lens.fx, "fl_y": lens.fy}
    shared |= {"cx": lens.cx + 0.5, "cy": lens.cy + 0.5}
    shared |= {"is_fisheye": True} if lens.fisheye else {"camera_model": "OPENCV"}
    dump(out / f"{file}.json", shared | more | {"frames": frames})
    return lens


kind("ns-metres-stated")(lambda out: transforms(out, SMALL, "npy", 1, depth_unit_scale_factor=1.0))
kind("ns-metres", False)(lambda out: transforms(out, SMALL, "npy", 1))
kind("ns-exr", False)(lambda out: transforms(out, SMALL, "exr", 1))
kind("ns-split")(lambda out: transforms(out, file="transforms_train"))
kind("ns-simple-pinhole")(lambda out: transforms(out, camera_model="SIMPLE_PINHOLE"))
kind("ngp-fisheye")(
    lambda out: transforms(
        out, replace(SMALL, fx=80, fy=80, fisheye=True), integer_depth_scale=0.001
    )
)


@kind("ns-sfm-depth", stated=False)
def _(out):
    transforms(out, per_metre=1000 / COLMAP_UNIT, unit=COLMAP_UNIT)
    for path in (out / "depths").iterdir():
        dense = np.array(Image.open(path))
        sparse = np.zeros_like(dense)
        sparse[::3, ::3] = dense[::3, ::3]
        Image.fromarray(sparse).save(path)


@kind("ns-missing-frame")
def _(out):
    transforms(out)
    listed = json.loads((out / "transforms.json").read_text())
    listed["frames"].append(listed["frames"][-1] | {"file_path": "images/frame_00007.png"})
    dump(out / "transforms.json", listed)


@kind("nerfcapture", stated=False)
def _(out):
    frames = []
    for i, pose in enumerate(POSES):
        colour(out / f"images/{i}.png", SMALL, pose)
        grey = (np.minimum(view(SMALL, pose)[0], 1) * 255).astype(np.uint8)
        Image.fromarray(grey).convert("RGBA").save(out / f"images/{i}.depth.png")
        names = {"file_path": f"images/{i}", "depth_path": f"images/{i}.depth.png"}
        frames.append(names | {"transform_matrix": pose @ TO_GL})
    lens = {"w": 160, "h": 120, "fl_x": SMALL.fx, "fl_y": SMALL.fy, "cx": 80, "cy": 60}
    dump(out / "transforms.json", lens | {"depth_integer_scale": 1, "frames": frames})


@kind("zipped", below="capture.zip")
def _(out):
    transforms(out / "capture")
    shutil.make_archive(str(out / "capture"), "zip", out, "capture")
    shutil.rmtree(out / "capture")


# ScanNet's layout, and its neighbours


def scannet(
    out, lens=SMALL, suffix="png", poses="pose", k="intrinsic/intrinsic_color.txt", of=None
):
    for i, pose in enumerate(POSES):
        colour(out / f"color/{i}.jpg", lens, pose)
        depth(out / f"depth/{i}.{suffix}", lens, pose)
        table(out / f"{poses}/{i}.txt", pose)
    table(out / k, (of or lens).matrix(4))
    return lens


kind("scannet-npy")(lambda out: scannet(out, suffix="npy"))
kind("scannet-25k")(lambda out: scannet(out, k="intrinsics_color.txt"))


@kind("posed-images")
def _(out):
    for i, pose in enumerate(POSES):
        colour(out / f"{i:05}.jpg", SMALL, pose)
        depth(out / f"{i:05}.png", SMALL, pose)
        table(out / f"{i:05}.txt", pose)
    table(out / "intrinsic.txt", SMALL.matrix(4))


@kind("open3d")
def _(out):
    log = []
    for i, pose in enumerate(POSES):
        colour(out / f"color/{i:05}.jpg", SMALL, pose)
        depth(out / f"depth/{i:05}.png", SMALL, pose)
        log += [f"{i} {i} {i + 1}", *map(words, pose)]
    at(out / "scene/trajectory.log").write_text("\n".join(log) + "\n")
    k = SMALL.matrix().T.ravel()
    dump(out / "intrinsic.json", {"width": 160, "height": 120, "intrinsic_matrix": k})


@kind("replica", below="room0")
def _(out):
    for i, pose in enumerate(POSES):
        colour(out / f"room0/results/frame{i:06}.jpg", SMALL, pose)
        depth(out / f"room0/results/depth{i:06}.png", SMALL, pose, 6553.5)
    table(out / "room0/traj.txt", POSES)
    lens = {key: getattr(SMALL, key) for key in ("w", "h", "fx", "fy", "cx", "cy")}
    dump(out / "cam_params.json", {"camera": lens | {"scale": 6553.5}})


# The product's own layout


def ours(out, matrices=POSES, suffix="png"):
    for i, pose in enumerate(POSES):
        colour(out / f"frames/{i}.png", SMALL, pose)
        depth(out / f"depth/{i}.{suffix}", SMALL, pose)
    lens = {key: getattr(SMALL, key) for key in ("fx", "fy", "cx", "cy")}
    dump(out / "cameras.json", lens | {"camera_to_world": matrices})


kind("ours-npy")(lambda out: ours(out, suffix="npy"))
kind("ours-gl", False)(lambda out: ours(out, [pose @ TO_GL for pose in POSES]))


# Phone apps, whose depth is coarser than their colour

LIDAR = SMALL.sized(80, 60)


@kind("scanner-app")
def _(out):
    for i, pose in enumerate(POSES):
        colour(out / f"frame_{i:05}.jpg", SMALL, pose)
        depth(out / f"depth_{i:05}.png", LIDAR, pose)
        confidence(out / f"conf_{i:05}.png", LIDAR, 2)
        camera = {"cameraPoseARFrame": (pose @ TO_GL).ravel(), "intrinsics": SMALL.matrix().ravel()}
        dump(out / f"frame_{i:05}.json", camera | {"frame_index": i, "time": i / 2})


@kind("polycam")
def _(out):
    colour(out / "thumbnail.jpg", LIDAR, POSES[2])
    dump(out / "mesh_info.json", {"alignmentTransform": np.eye(4).ravel()})
    for i, pose in enumerate(POSES):
        time, matrix = 9000000000 + 500000 * i, pose @ TO_GL
        colour(out / f"keyframes/images/{time}.jpg", SMALL, pose)
        depth(out / f"keyframes/depth/{time}.png", LIDAR, pose)
        confidence(out / f"keyframes/confidence/{time}.png", LIDAR, 255)
        camera = {key: getattr(SMALL, key) for key in ("fx", "fy", "cx", "cy")}
        camera |= {f"t_{r}{c}": matrix[r, c] for r in range(3) for c in range(4)}
        camera |= {"width": 160, "height": 120, "blur_score": 100}
        dump(out / f"keyframes/cameras/{time}.json", camera)


@kind("stray")
def _(out):
    import av

    rows = ["timestamp, frame, x, y, z, qx, qy, qz, qw"]
    with av.open(str(at(out / "rgb.mp4")), "w") as video:
        stream = video.add_stream("libx265", 2, options={"x265-params": "log-level=none"})
        context = stream.codec_context
        context.width, context.height, context.pix_fmt = 160, 120, "yuv420p"
        for i, pose in enumerate(POSES):
            video.mux(stream.encode(av.VideoFrame.from_image(picture(SMALL, pose))))
            depth(out / f"depth/{i:06}.png", LIDAR, pose)
            confidence(out / f"confidence/{i:06}.png", LIDAR, 2)
            rows.append(f"{i / 2}, {i:06}, " + words([*pose[:3, 3], *quaternion(pose)], ", "))
        video.mux(stream.encode())
    (out / "odometry.csv").write_text("\n".join(rows) + "\n")
    table(out / "camera_matrix.csv", SMALL.matrix(), ", ")


@kind("record3d")
def _(out):
    for i, pose in enumerate(POSES):
        colour(out / f"rgb/{i}.jpg", SMALL, pose)
        depth(out / f"depth/{i}.exr", LIDAR, pose, 1)
    poses = [[*quaternion(pose @ TO_GL), *pose[:3, 3]] for pose in POSES]
    sizes = {"w": 160, "h": 120, "dw": LIDAR.w, "dh": LIDAR.h}
    dump(out / "metadata.json", sizes | {"K": SMALL.matrix().T.ravel(), "fps": 2, "poses": poses})


@kind("arkitscenes")
def _(out):
    rows = []
    for i, pose in enumerate(POSES):
        time, back = 3000 + i / 2, np.linalg.inv(pose)
        name = f"10000001_{time:.3f}"
        colour(out / f"lowres_wide/{name}.png", SMALL, pose)
        depth(out / f"lowres_depth/{name}.png", SMALL, pose)
        lens = "160 120 " + words([SMALL.fx, SMALL.fy, SMALL.cx, SMALL.cy])
        at(out / f"lowres_wide_intrinsics/{name}.pincam").write_text(lens)
        rows.append([time, *np.multiply(*axis_angle(back)), *back[:3, 3]])
    table(out / "lowres_wide.traj", rows)


@kind("rs-convert", stated=False)
def _(out):
    for i, pose in enumerate(POSES):
        time = 1700000000000 + 500 * i
        colour(out / f"run_Color_{time + 0.25:.14f}.png", SMALL, pose)
        share = view(SMALL, pose)[0] / 5
        paint = np.stack([share, 1 - np.abs(2 * share - 1), 1 - share], -1) * 255
        Image.fromarray(paint.astype(np.uint8)).save(out / f"run_Depth_{time + 3.5:.14f}.png")


def truth(lens):
    """Whole pixels, in threes, where ns-sfm-depth has readings."""
    a, b = ([int(x * lens.w) // 3 * 3, int(y * lens.h) // 3 * 3] for x, y in (SPOT_A, SPOT_B))
    first, last = cast(lens, POSES[0], *a)[1], cast(lens, POSES[-1], *b)[1]
    again = lens.pixel((np.linalg.inv(POSES[-1]) @ [*first, 1])[:3])
    assert 0 <= again[0] < lens.w and 0 <= again[1] < lens.h
    assert np.allclose(cast(lens, POSES[-1], *again)[1], first)
    return {
        "frames": COUNT,
        "a": {"frame": 0, "pixel": a},
        "b": {"frame": COUNT - 1, "pixel": b},
        "metres": round(float(np.linalg.norm(first - last)), 4),
        "a_again": {"frame": COUNT - 1, "pixel": np.round(again, 2)},
    }


def main(out):
    for name, (write, stated, below) in KINDS.items():
        lens = write(out / name) or SMALL
        about = {"open": str(Path(name, below)), "stated": stated}
        dump(out / f"{name}.truth.json", about | truth(lens))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
