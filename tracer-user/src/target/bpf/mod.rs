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
pub use object::{MAX_TALLY_ROWS, Object, Target};
pub use syscall::{Link, Place, Program, module_btf};
