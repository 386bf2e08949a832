//! Ends a report that runs out of memory with a message and status 2. Otherwise Rust would
//! abort, or the kernel would kill some process of a node that is sick already.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::OnceLock;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};

use crate::cli::Status;

/// The message for a failed allocation, which is set once a report has begun. The message is made
/// ahead, as nothing can be allocated when it is needed.
static OUT_OF_MEMORY: OnceLock<String> = OnceLock::new();

/// Limits the process to half of the machine's memory, unless the user has already set a limit.
pub fn set_limit() {
    if let Ok(machine) = nix::sys::sysinfo::sysinfo()
        && let Ok((RLIM_INFINITY, hard)) = getrlimit(Resource::RLIMIT_DATA)
    {
        // Without the limit, a report still works.
        let _ = setrlimit(Resource::RLIMIT_DATA, machine.ram_total() / 2, hard);
    }
    let limits = [Resource::RLIMIT_DATA, Resource::RLIMIT_AS].map(getrlimit);
    let limit = limits.into_iter().flatten().map(|(soft, _)| soft).min();
    let limit = bytesize::ByteSize(limit.unwrap_or(RLIM_INFINITY));
    OUT_OF_MEMORY.get_or_init(|| {
        format!(
            "qptrace: out of memory (the limit is {limit}), so the report is incomplete; \
             name fewer traces, narrow them with --device or --lqpn, or raise the limit with ulimit\n"
        )
    });
}

/// Returns `memory`, or ends the process if the allocation failed during a report.
fn exit_if_null(memory: *mut u8) -> *mut u8 {
    if memory.is_null()
        && let Some(message) = OUT_OF_MEMORY.get()
    {
        let _ = nix::unistd::write(std::io::stderr(), message.as_bytes());
        // SAFETY: `_exit` takes no pointer and never returns. Unlike `exit`, it runs no handler
        // that might allocate.
        unsafe { libc::_exit(Status::BadInput as i32) }
    }
    memory
}

/// The system's allocator, with a check of each result.
struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

// SAFETY: each call goes to the system's allocator unchanged, and so does each result that returns.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the same contract.
        exit_if_null(unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the same contract.
        exit_if_null(unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller keeps the same contract, and the memory is the system's.
        exit_if_null(unsafe { System.realloc(memory, layout, size) })
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller keeps the same contract, and the memory is the system's.
        unsafe { System.dealloc(memory, layout) }
    }
}
