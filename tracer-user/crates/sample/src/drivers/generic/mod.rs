//! What can be seen under a driver that has no folder here. Its kernel QPs are counted at the two
//! functions that its table of operations names, and no ring is read.

mod backlog;

use qptrace_target::{Function, KernelAddress};

pub use self::backlog::{Backlog, Losses};
use super::DRIVERS;
use crate::rdma::hooks::{HookSpec, Role};
use crate::rdma::ib_core::Device;

/// In every kernel, `poll_cq` follows `post_send`, `post_recv` and the two drains.
const TO_POLL: usize = 4;

/// Whether the device's driver has no reader, so that the device gets only these counts.
pub fn serves(device: &Device) -> bool {
    DRIVERS
        .iter()
        .all(|driver| Some(driver.module) != device.module)
}

/// Finds the functions that post and poll, given the start of a table of operations and the
/// functions that it points at. How the table begins differs between kernels, so the two are known
/// by their names and their distance. A driver with no data path in the kernel has neither.
pub fn data_path<'a>(
    operations: &[KernelAddress],
    functions: &'a [Function],
) -> Option<[(&'a Function, Role); 2]> {
    let named = |address: KernelAddress, verb| {
        let mut functions = functions.iter();
        functions.find(|function| function.address == address && function.name.contains(verb))
    };
    operations.windows(TO_POLL + 1).find_map(|run| {
        let post = named(run[0], "post_send")?;
        let poll = named(run[TO_POLL], "poll_cq")?;
        Some([(post, Role::Post), (poll, Role::Poll)])
    })
}

/// Makes a hook for one of those functions. Its names are leaked, which does no harm: a hook lasts
/// as long as the run, and there is room for only a few.
pub fn hook(function: &Function, role: Role) -> HookSpec {
    HookSpec {
        module: function.module.clone().map(|module| &*module.leak()),
        address: Some(function.address),
        ..HookSpec::new("", function.name.clone().leak(), role)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(table: &[&str]) -> Option<[String; 2]> {
        let functions = (1..).zip(table).map(|(address, name)| Function {
            address: KernelAddress(address),
            module: None,
            name: (*name).to_owned(),
        });
        let functions: Vec<_> = functions.collect();
        let operations: Vec<_> = functions.iter().map(|function| function.address).collect();
        data_path(&operations, &functions)
            .map(|both| both.map(|(function, _)| function.name.clone()))
    }

    #[test]
    fn the_data_path_is_found_however_the_table_begins() {
        let verbs = ["x_v2_post_send", "x_post_recv", "", "", "x_v2_poll_cq", ""];
        for header in [&[""][..], &["", "", "", ""]] {
            let expected = ["x_v2_post_send", "x_v2_poll_cq"].map(String::from);
            assert_eq!(found(&[header, &verbs].concat()), Some(expected));
        }
    }

    #[test]
    fn a_name_in_another_place_is_not_hooked() {
        assert_eq!(found(&["x_post_send", "", "", "x_poll_cq", "", ""]), None);
        assert_eq!(
            found(&["", "", "x_query_device", "", "", "x_query_port"]),
            None
        );
    }
}
