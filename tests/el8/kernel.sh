#!/bin/bash
# Builds RHEL 8's kernel with RHEL's own configuration, less the drivers that no guest needs.
#
#   kernel.sh DIR
#
# The sources are in DIR/source. DIR then looks like a Debian kernel in the cache.
set -euo pipefail
dir=$(realpath "$1")
cd "$dir/source"
rhel() { sed -n "s/^RHEL_$1 = //p" Makefile.rhelver; }

# Its objtool knows only gcc 8's names for the cold parts of functions, and fails on an object with no symbols.
# A newer gcc would check a stack canary that start_secondary has just changed.
kbuild() {
  make -j"$(nproc)" CC=gcc-11 HOSTCC='gcc-11 -w' DISABLE_WERROR=1 LOCALVERSION= \
    KCFLAGS='-w -fno-reorder-blocks-and-partition' OBJECT_FILES_NON_STANDARD_thunk_64.o=y \
    CFLAGS_smpboot.o=-fno-stack-protector "$@"
}

modules=(mlx5_core mlx5_ib mlx4_core mlx4_ib ib_core ib_uverbs ib_umad ib_ipoib rdma_cm rdma_ucm rdma_rxe siw
  nvme_rdma nvmet_rdma null_blk nfsd nfsv4 rpcrdma ib_srp ib_srpt sd_mod
  dummy veth sch_netem libcrc32c crc32_generic tls psample mlxfw pci_hyperv_intf)
unused=(USB_SUPPORT SOUND DRM FB AGP HID I2C MEDIA_SUPPORT WLAN WIRELESS XEN STAGING MODULE_SIG ATA MD SCSI_LOWLEVEL)

cp almalinux/kernel-x86_64.config .config
kbuild olddefconfig
printf '%s\n' Module "${modules[@]}" >lsmod
kbuild LSMOD=lsmod localmodconfig < <(yes '')
for option in "${unused[@]}"; do scripts/config -d "$option"; done
# The rig mounts by 9p, and its card needs the interrupt injection that aer_inject selects.
scripts/config -m NET_9P -m NET_9P_VIRTIO -m 9P_FS -m PCIEAER_INJECT \
  --set-str LOCALVERSION "-$(rhel RELEASE).el8_$(rhel MINOR).x86_64"
kbuild olddefconfig

# RHEL 8 knows neither of the newer kinds of BTF.
printf '#!/bin/sh\nexec pahole --skip_encoding_btf_enum64 --skip_encoding_btf_decl_tag "$@"\n' >pahole
chmod +x pahole
kbuild PAHOLE="$PWD/pahole" bzImage modules

release=$(<include/config/kernel.release)
mkdir -p "$dir"/{boot,debuginfo,usr/src}
kbuild INSTALL_MOD_PATH="$dir" INSTALL_MOD_STRIP=1 modules_install
cp arch/x86/boot/bzImage "$dir/boot/vmlinuz-$release"
find . -name '*.ko' -exec ln -ft "$dir/debuginfo" {} +
ln -sfn "$PWD" "$dir/usr/src/linux-headers-$release"
