//! Debian's systemd and Slurm for the cluster's nodes. They are unpacked into the cache, so no
//! service starts on the host. A node lays them over the host's files.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::debian::Archive;
use crate::host::{self, Checked};

const PACKAGES: &[&str] = &["systemd", "slurmctld", "slurmd", "sudo"];

/// The directory that stands for `/` to those packages and to all that they need.
pub fn fetch() -> Result<PathBuf> {
    host::cached(&PACKAGES.join("+"), |root| {
        Archive::open(&root.join("apt"), &["bookworm", "bookworm-security"])?
            .unpack_with_dependencies(PACKAGES, root)?;
        // On the host these are links into /usr, which a directory of the same name would hide.
        for name in ["bin", "lib", "lib64", "sbin"] {
            Command::new("cp")
                .args(["--archive", "--link", "--force", name, "usr"])
                .current_dir(root)
                .check()?;
            fs::remove_dir_all(root.join(name))?;
        }
        Ok(())
    })
}
