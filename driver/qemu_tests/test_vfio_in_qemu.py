"""`VfioDevice` against Debian's kernel, an emulated IOMMU and QEMU's `edu` device.

The guest's root is this machine's, read-only, so it runs the same Python on `in_guest.py`.
"""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

MODULES = ("virtio_pci", "9pnet_virtio", "9p", "vfio_iommu_type1", "vfio-pci")
INIT = """#!/busybox sh
/busybox --install -s /bin
for module in /modules/*; do insmod $module; done
mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000 root /sysroot
mount -t proc none /sysroot/proc; mount -t sysfs none /sysroot/sys
mount -t devtmpfs none /sysroot/dev; mount -t tmpfs none /sysroot/run
ip link set lo up
chroot /sysroot {command}
echo "guest status $?"
poweroff -f
"""


def output(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def first_root(folder, release, command):
    for name in ("bin", "modules", "sysroot"):
        (folder / name).mkdir(parents=True)
    shutil.copy(shutil.which("busybox"), folder)
    needed = output("/sbin/modprobe", "-S", release, "--show-depends", "-a", *MODULES)
    paths = [line.split()[1] for line in needed.splitlines() if line.startswith("insmod")]
    for n, path in enumerate(dict.fromkeys(paths)):
        shutil.copy(path, folder / f"modules/{n:02}.ko")
    (folder / "init").write_text(INIT.format(command=shlex.join(command)))
    (folder / "init").chmod(0o755)
    archive = folder.with_suffix(".cpio")
    output("sh", "-c", 'find . | cpio --quiet -o -H newc > "$0"', archive, cwd=folder)
    return archive


def test_vfio_in_a_guest(tmp_path):
    kernel = max(Path("/boot").glob("vmlinuz-*"))
    output(sys.executable, "-m", "mrc_cli", "libmrc", "--out", tmp_path / "lib")
    command = ["/usr/bin/env", f"PYTHONPATH={os.pathsep.join(sys.path)}", "TMPDIR=/run"]
    command += [sys.executable, str(Path(__file__).with_name("in_guest.py")), str(tmp_path / "lib")]
    initrd = first_root(tmp_path / "initrd", kernel.name.removeprefix("vmlinuz-"), command)
    machine = (
        "-machine q35,accel=tcg,kernel-irqchip=split -cpu max -m 1024 -nographic -no-reboot"
        " -nic none -device intel-iommu,intremap=on"
        # Behind a port of its own, so that the kernel can reset it.
        " -device pcie-root-port,id=slot1 -device edu,bus=slot1,dma_mask=0xffffffffffff"
        " -virtfs local,path=/,mount_tag=root,security_model=none,readonly=on,multidevs=remap"
    )
    boot = ["-kernel", kernel, "-initrd", initrd]
    boot += ["-append", "console=ttyS0 loglevel=1 intel_iommu=on iommu.strict=1 panic=-1"]
    shown = output(
        "qemu-system-x86_64", *machine.split(), *boot, stdin=subprocess.DEVNULL, timeout=1500
    )
    print(shown)
    assert "guest status 0" in shown
