#!/bin/bash
# Builds MLNX_OFED's modules for the kernel that kernel.sh made, and puts them in place of its RDMA drivers.
#
#   ofed.sh DIR KERNEL_DIR
#
# The sources are in DIR/source, which keeps the modules with their DWARF.
set -euo pipefail
dir=$(realpath "$1") base=$(realpath "$2")
kernel=$base/source
release=$(<"$kernel/include/config/kernel.release")
cd "$dir/source"
mkdir -p bin && ln -sf "$(command -v gcc-11)" bin/gcc
export PATH=$PWD/bin:$PATH KCFLAGS=-fno-reorder-blocks-and-partition

# configure applies the backports with git am.
git init -q && git config user.name build && git config user.email build@localhost
git add -A && git commit -qm source
./configure --force-autogen --with-njobs="$(nproc)" --kernel-version="$release" \
  --kernel-sources="$kernel" --with-linux="$kernel" --with-linux-obj="$kernel" \
  --with-{core,user_mad,user_access,addr_trans,mlx5,mlxfw,ipoib,nfsrdma,srp}-mod \
  --with-{scsi_transport_srp,nvmf_host,nvmf_target}-mod
make -j"$(nproc)" KCFLAGS="-w $KCFLAGS"

cp -al "$base"/{boot,debuginfo,usr} "$dir"
cp -a "$base/lib" "$dir"
modules=$dir/lib/modules/$release
rm -r "$modules"/kernel/{drivers/{infiniband,net/ethernet/mellanox,nvme,scsi/scsi_transport_srp.ko},net/sunrpc/xprtrdma}
mkdir "$modules/extra"
find . -name '*.ko' | while read -r module; do
  objcopy --strip-debug "$module" "$modules/extra/${module##*/}"
  ln -f "$module" "$dir/debuginfo"
done
/sbin/depmod -b "$dir" "$release"
