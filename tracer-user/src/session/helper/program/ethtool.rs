//! Reads what `ethtool -S` prints, which is the only place that counts pause frames by priority.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use bytes::Buf;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};

const GET_STRINGS: u32 = 0x1b;
const GET_STATISTICS: u32 = 0x1d;
const NAMES_OF_STATISTICS: u32 = 1;
const NAME_BYTES: usize = 32;
const VALUE_BYTES: usize = 8;
/// The kernel writes all the items that the driver has, whatever room there is. mlx5 has a few
/// hundred for each of at most 256 channels. Pages that are not written cost nothing.
const MOST_ITEMS: usize = 1 << 20;

pub fn statistics(netdev: &str) -> io::Result<Vec<(String, u64)>> {
    let socket = socket(
        AddressFamily::Inet,
        SockType::Datagram,
        SockFlag::SOCK_CLOEXEC,
        None,
    )?;
    let names = ask(
        &socket,
        netdev,
        &[GET_STRINGS, NAMES_OF_STATISTICS],
        NAME_BYTES,
    )?;
    let values = ask(&socket, netdev, &[GET_STATISTICS], VALUE_BYTES)?;
    // A change of the number of channels between the two requests would pair them wrongly.
    if names.len() / NAME_BYTES != values.len() / VALUE_BYTES {
        return Err(io::ErrorKind::Interrupted.into());
    }
    let pairs = names
        .chunks_exact(NAME_BYTES)
        .zip(values.chunks_exact(VALUE_BYTES));
    let named = pairs.map(|(name, mut value)| {
        let name = String::from_utf8_lossy(name);
        (name.trim_end_matches('\0').to_owned(), value.get_u64_le())
    });
    Ok(named.collect())
}

/// Returns the items of the answer. The kernel writes their count behind `request`, and then them.
fn ask(socket: &OwnedFd, netdev: &str, request: &[u32], item_bytes: usize) -> io::Result<Vec<u8>> {
    let count_at = size_of_val(request);
    let items_at = count_at + size_of::<u32>();
    let mut buffer = vec![0_u8; items_at + MOST_ITEMS * item_bytes];
    buffer[..count_at].copy_from_slice(bytemuck::cast_slice(request));
    let mut interface = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru {
            ifru_data: buffer.as_mut_ptr().cast(),
        },
    };
    let name = &mut interface.ifr_name[..libc::IFNAMSIZ - 1];
    for (place, byte) in name.iter_mut().zip(netdev.bytes()) {
        *place = byte as _;
    }
    // SAFETY: the request points to a buffer that outlives the call, with room for any driver's answer.
    let status = unsafe {
        libc::ioctl(
            socket.as_raw_fd(),
            libc::SIOCETHTOOL as _,
            &raw mut interface,
        )
    };
    if status != 0 {
        return Err(io::Error::last_os_error());
    }
    let count = (&buffer[count_at..]).get_u32_le() as usize;
    Ok(buffer[items_at..][..count.min(MOST_ITEMS) * item_bytes].to_vec())
}
