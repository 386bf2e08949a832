//! What `ethtool -S` prints, which is the only place that counts pause frames by priority.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use bytes::Buf;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};

const GET_STRINGS: u32 = 0x1b;
const GET_STATISTICS: u32 = 0x1d;
const NAMES_OF_STATISTICS: u32 = 1;
const NAME: usize = 32;
/// The kernel writes all that the driver has, whatever room there is. mlx5 has a few hundred for
/// each of at most 256 channels. Pages that are not written cost nothing.
const ROOM: usize = 1 << 20;

/// The answer repeats `request`, and goes on with a count and so many items of `each` bytes.
fn ask(socket: &OwnedFd, netdev: &str, request: &[u32], each: usize) -> io::Result<Vec<u8>> {
    let header = 4 * (request.len() + 1);
    let mut buffer = vec![0_u8; header + ROOM * each];
    buffer[..header - 4].copy_from_slice(bytemuck::cast_slice(request));
    let mut interface = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru {
            ifru_data: buffer.as_mut_ptr().cast(),
        },
    };
    for (place, byte) in interface.ifr_name[..libc::IFNAMSIZ - 1]
        .iter_mut()
        .zip(netdev.bytes())
    {
        *place = byte as _;
    }
    // SAFETY: the request points to a buffer that outlives the call, with room for any driver's answer.
    if unsafe {
        libc::ioctl(
            socket.as_raw_fd(),
            libc::SIOCETHTOOL as _,
            &raw mut interface,
        )
    } != 0
    {
        return Err(io::Error::last_os_error());
    }
    let count = ((&buffer[header - 4..]).get_u32_le() as usize).min(ROOM);
    Ok(buffer[header..][..count * each].to_vec())
}

pub fn statistics(netdev: &str) -> io::Result<Vec<(String, u64)>> {
    let socket = socket(
        AddressFamily::Inet,
        SockType::Datagram,
        SockFlag::SOCK_CLOEXEC,
        None,
    )?;
    let names = ask(&socket, netdev, &[GET_STRINGS, NAMES_OF_STATISTICS], NAME)?;
    let values = ask(&socket, netdev, &[GET_STATISTICS], 8)?;
    // Changing the number of channels in between would pair them wrongly.
    if names.len() / NAME != values.len() / 8 {
        return Err(io::ErrorKind::Interrupted.into());
    }
    let pairs = names.chunks_exact(NAME).zip(values.chunks_exact(8));
    let named = pairs.map(|(name, mut value)| {
        let name = String::from_utf8_lossy(name);
        (name.trim_end_matches('\0').to_owned(), value.get_u64_le())
    });
    Ok(named.collect())
}
