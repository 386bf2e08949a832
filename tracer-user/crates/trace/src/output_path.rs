//! The way to every file that qptrace writes. Root often writes where others can, as in
//! `/var/tmp`, so a path is walked one name at a time, and never through another user's link.
//! Every later step uses the directory that the walk reached, whatever is renamed meanwhile.

use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, openat, readlinkat, renameat};
use nix::sys::stat::{Mode, mkdirat};
use nix::sys::statfs::{PROC_SUPER_MAGIC, fstatfs};
use nix::unistd::{UnlinkatFlags, geteuid, unlinkat};

/// The kernel follows as many links in one path.
const MAX_LINKS: u32 = 40;
/// The mode of a new file. Traces and reports hold the kernel's log, so only their owner may read.
const PRIVATE: Mode = Mode::S_IRUSR.union(Mode::S_IWUSR);

/// A name in an open directory, at which a file can be made, replaced or removed.
pub struct OutputPath {
    directory: File,
    name: OsString,
    /// The path that the links led to.
    pub path: PathBuf,
    /// The file that had the name when the path was walked.
    existing: Option<Metadata>,
    /// True if the name is a link in `/proc` that stands for an open file. `/dev/stdout` leads to one.
    is_descriptor: bool,
}

fn open_in(directory: impl AsFd, name: &OsStr, flags: OFlag) -> io::Result<File> {
    Ok(openat(directory, name, flags | OFlag::O_CLOEXEC, PRIVATE)?.into())
}

/// Makes a directory, unless something has that name already.
fn make_directory(parent: &File, name: &OsStr) -> io::Result<()> {
    match mkdirat(parent, name, Mode::from_bits_truncate(0o777)) {
        Ok(()) | Err(Errno::EEXIST) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// The parts of a path, with the first part last, so that a walk can pop them in order.
fn names(path: &Path) -> impl Iterator<Item = OsString> {
    path.iter().rev().map(OsStr::to_owned)
}

/// Refuses a link or a pipe of another user, if qptrace runs as root.
fn check_owner(entry: &Metadata, path: &Path, what: &str, advice: &str) -> io::Result<()> {
    if entry.uid() == 0 || !geteuid().is_root() {
        return Ok(());
    }
    let path = path.display();
    let uid = entry.uid();
    let refusal =
        format!("{path} is a {what} of user {uid}, which root does not write through; {advice}");
    Err(io::Error::new(io::ErrorKind::PermissionDenied, refusal))
}

/// Whether the disk is full or failing. That must not stop the diagnosis, whereas a wrong path is an
/// error for the user to fix.
pub fn is_disk_trouble(error: &io::Error) -> bool {
    let errno = error.raw_os_error().map(Errno::from_raw);
    matches!(errno, Some(Errno::ENOSPC | Errno::EDQUOT | Errno::EIO))
}

impl OutputPath {
    pub fn resolve(path: &Path) -> io::Result<Self> {
        Self::walk(path, false)
    }

    /// Like [`Self::resolve`], but also makes the directories on the way.
    pub fn resolve_making_directories(path: &Path) -> io::Result<Self> {
        Self::walk(path, true)
    }

    fn walk(path: &Path, makes_directories: bool) -> io::Result<Self> {
        let start = if path.is_absolute() { "/" } else { "." };
        let mut directory = open_in(AT_FDCWD, start.as_ref(), OFlag::O_PATH)?;
        let mut to_go: Vec<_> = names(path).collect();
        let mut reached = PathBuf::new();
        let mut links = 0;
        while let Some(name) = to_go.pop() {
            let path = reached.join(&name);
            let is_last = to_go.is_empty();
            if makes_directories && !is_last {
                make_directory(&directory, &name)?;
            }
            let mut entry = match open_in(&directory, &name, OFlag::O_PATH | OFlag::O_NOFOLLOW) {
                Ok(entry) => entry,
                Err(error) if is_last && error.kind() == io::ErrorKind::NotFound => {
                    return Ok(Self {
                        directory,
                        name,
                        path,
                        existing: None,
                        is_descriptor: false,
                    });
                }
                Err(error) => return Err(error),
            };

            let metadata = entry.metadata()?;
            let mut is_descriptor = false;
            if metadata.is_symlink() {
                check_owner(&metadata, &path, "link", "name the place that it leads to")?;
                is_descriptor = fstatfs(&directory)?.filesystem_type() == PROC_SUPER_MAGIC;
                if !is_descriptor {
                    links += 1;
                    if links > MAX_LINKS {
                        return Err(Errno::ELOOP.into());
                    }
                    to_go.extend(names(readlinkat(&entry, "")?.as_ref()));
                    continue;
                }
                // The text of such a link may be no path, so only the kernel can follow the link.
                entry = open_in(&directory, &name, OFlag::O_PATH)?;
            }

            if is_last {
                let existing = Some(entry.metadata()?);
                return Ok(Self {
                    directory,
                    name,
                    path,
                    existing,
                    is_descriptor,
                });
            }
            directory = entry;
            reached = path;
        }
        Err(Errno::ENOENT.into())
    }

    /// The regular file that has this name now.
    pub fn file(&self) -> Option<&Metadata> {
        if self.is_descriptor {
            return None;
        }
        self.existing.as_ref().filter(|existing| existing.is_file())
    }

    /// Whether something other than a regular file has this name, such as a pipe or a terminal.
    pub fn is_special(&self) -> bool {
        self.existing.is_some() && self.file().is_none()
    }

    /// Opens a pipe or a terminal, or makes a private file. An old file is replaced, never
    /// reused: its owner, and whoever has it open, could go on reading it.
    pub fn create(&self, overwrite: bool) -> io::Result<File> {
        match &self.existing {
            Some(special) if self.is_special() => return self.open_special(special),
            Some(_) if overwrite => self.remove()?,
            _ => {}
        }
        self.create_new(&self.name)
            .map_err(|error| match error.kind() {
                io::ErrorKind::AlreadyExists => io::Error::new(
                    error.kind(),
                    "it exists; choose another name, or overwrite it with --force",
                ),
                _ => error,
            })
    }

    /// Opens the pipe or the device that the walk found, and no other that has taken its name.
    fn open_special(&self, special: &Metadata) -> io::Result<File> {
        if special.file_type().is_block_device() {
            return Err(io::Error::other("it is a disk; name a file"));
        }
        if special.file_type().is_fifo() && !self.is_descriptor {
            check_owner(special, &self.path, "pipe", "make it as root")?;
        }
        let mut flags = OFlag::O_WRONLY | OFlag::O_APPEND | OFlag::O_NOCTTY;
        flags.set(OFlag::O_NOFOLLOW, !self.is_descriptor);
        let stream = open_in(&self.directory, &self.name, flags)?;
        let identity = |data: &Metadata| (data.dev(), data.ino(), data.uid(), data.file_type());
        if identity(&stream.metadata()?) != identity(special) {
            return Err(io::Error::other("it was replaced while it was opened"));
        }
        Ok(stream)
    }

    fn create_new(&self, name: &OsStr) -> io::Result<File> {
        open_in(
            &self.directory,
            name,
            OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL,
        )
    }

    /// Replaces the file in one step, with one that everyone can read.
    pub fn publish(&self, content: &[u8]) -> io::Result<()> {
        self.replace(|file| {
            file.set_permissions(PermissionsExt::from_mode(0o644))?;
            file.write_all(content)
        })
    }

    /// Replaces the file in one step, with the private one that `fill` has written.
    pub fn replace(&self, fill: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
        if self.is_special() {
            return Err(io::Error::other("it is no regular file"));
        }
        self.with_staging(|mut file, staging| {
            fill(&mut file)?;
            let directory = &self.directory;
            Ok(renameat(directory, staging, directory, &*self.name)?)
        })
    }

    /// Tries whether [`Self::publish`] can work. A full disk is no error, as it may yet get room.
    pub fn check_publishable(&self) -> io::Result<()> {
        match self.with_staging(|_, _| Ok(())) {
            Err(error) if is_disk_trouble(&error) => Ok(()),
            tried => tried,
        }
    }

    /// Calls `act` with a new temporary file and its name, and leaves no such file behind.
    fn with_staging(&self, act: impl FnOnce(File, &Path) -> io::Result<()>) -> io::Result<()> {
        let staging = Path::new(&self.name).with_added_extension("tmp");
        let clear = || _ = unlinkat(&self.directory, &staging, UnlinkatFlags::NoRemoveDir);
        clear();
        let acted = act(self.create_new(staging.as_ref())?, &staging);
        clear();
        acted
    }

    pub fn remove(&self) -> io::Result<()> {
        Ok(unlinkat(
            &self.directory,
            &*self.name,
            UnlinkatFlags::NoRemoveDir,
        )?)
    }

    /// Syncs the directory, as after a crash a file is of no use without its name.
    pub fn sync_name(&self) -> io::Result<()> {
        open_in(&self.directory, ".".as_ref(), OFlag::O_RDONLY)?.sync_all()
    }

    /// The type of the directory's file system, as `statfs` gives it.
    pub fn file_system(&self) -> io::Result<u32> {
        Ok(fstatfs(&self.directory)?.filesystem_type().0 as u32)
    }
}
