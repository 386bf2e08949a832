//! Loading and attaching the embedded eBPF object.
//!
//! aya parses the object and makes its maps. Loading is done here, because each hook gets its own
//! copy of a program over the same maps, and because aya cannot attach fentry to a module.

mod functions;
mod mapped;
mod object;
mod placeholders;
mod syscall;

pub use mapped::Mapped;
pub use object::{Maps, Object, counter_rows};
pub use syscall::{Link, Place, Program, ProgramKind, create_array, module_btf, set_inner_map};

pub use super::preflight::check_kprobes;
