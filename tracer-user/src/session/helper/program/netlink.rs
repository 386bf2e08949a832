//! Asks the RDMA core about one QP, as `rdma resource show qp` does.

use std::io;

use netlink_packet_core::{
    DecodeError, DefaultMessage, DefaultNla, Emitable, NLM_F_DUMP, NLM_F_REQUEST, NetlinkHeader,
    NetlinkMessage, NetlinkPayload, NlasIterator, parse_string, parse_u32,
};
use netlink_sys::{Socket, protocols};
use qptrace_trace::Qpn;

/// A message's type holds the number of the RDMA core's client above the number of the command.
const CLIENT: u16 = 5 << 10;
/// Counts each device's resources. Unlike the list of devices, that reads no card's registers.
const GET_RESOURCES: u16 = CLIENT | 9;
const GET_QP: u16 = CLIENT | 10;
const GET_RAW_QP: u16 = CLIENT | 19;

// The kinds of attributes.
const DEVICE_INDEX: u16 = 1;
const DEVICE_NAME: u16 = 2;
const PORT: u16 = 3;
const LOCAL_QPN: u16 = 21;
const REMOTE_QPN: u16 = 22;
const RAW: u16 = 85;

const LARGEST_DATAGRAM: usize = 1 << 16;

pub struct Device {
    socket: Socket,
    index: u32,
}

impl Device {
    pub fn open(name: &str) -> io::Result<Self> {
        let socket = Socket::new(protocols::NETLINK_RDMA)?;
        for device in exchange(&socket, GET_RESOURCES, NLM_F_DUMP, &[])? {
            if attribute(&device, DEVICE_NAME, parse_string).is_ok_and(|found| found == name) {
                let index = attribute(&device, DEVICE_INDEX, parse_u32)?;
                return Ok(Self { socket, index });
            }
        }
        Err(io::Error::from_raw_os_error(libc::ENODEV))
    }

    /// Returns the firmware's dump of the QP. Not every driver and firmware can make one.
    pub fn dump_qp(&self, port: u32, qpn: Qpn) -> io::Result<Vec<u8>> {
        attribute(&self.ask(GET_RAW_QP, port, qpn)?, RAW, |dump| {
            Ok(dump.to_vec())
        })
    }

    pub fn remote_qpn(&self, port: u32, qpn: Qpn) -> io::Result<Qpn> {
        attribute(&self.ask(GET_QP, port, qpn)?, REMOTE_QPN, parse_u32).map(Qpn)
    }

    fn ask(&self, command: u16, port: u32, qpn: Qpn) -> io::Result<DefaultMessage> {
        let number = |kind, value: u32| DefaultNla::new(kind, value.to_ne_bytes().to_vec());
        let attributes = [
            number(DEVICE_INDEX, self.index),
            number(PORT, port),
            number(LOCAL_QPN, qpn.0),
        ];
        let answers = exchange(&self.socket, command, 0, &attributes)?;
        answers
            .into_iter()
            .next()
            .ok_or_else(|| io::Error::other("the kernel's answer is empty"))
    }
}

fn attribute<T>(
    message: &DefaultMessage,
    kind: u16,
    parse: fn(&[u8]) -> Result<T, DecodeError>,
) -> io::Result<T> {
    let mut attributes = NlasIterator::new(message.payload()).map_err(io::Error::other)?;
    match attributes.find(|attribute| attribute.kind() == kind) {
        Some(attribute) => parse(attribute.value()).map_err(io::Error::other),
        None => Err(io::Error::other(format!(
            "the kernel's answer lacks attribute {kind}"
        ))),
    }
}

/// Sends one request, and returns the messages of its answer.
fn exchange(
    socket: &Socket,
    command: u16,
    flags: u16,
    attributes: &[DefaultNla],
) -> io::Result<Vec<DefaultMessage>> {
    let mut payload = Vec::new();
    attributes.emit(&mut payload).map_err(io::Error::other)?;
    let message = NetlinkMessage::new(
        NetlinkHeader::new(NLM_F_REQUEST | flags, 0, 0),
        NetlinkPayload::InnerMessage(DefaultMessage::new(command, payload)),
    );
    let mut request = Vec::new();
    message.emit(&mut request).map_err(io::Error::other)?;
    socket.send(&request, 0)?;

    let mut answers = Vec::new();
    let mut datagram = Vec::with_capacity(LARGEST_DATAGRAM);
    loop {
        datagram.clear();
        socket.recv(&mut datagram, 0)?;
        let is_last = read_datagram(&datagram, &mut answers)?;
        // Only a dump goes on over several datagrams.
        if is_last || flags & NLM_F_DUMP == 0 {
            return Ok(answers);
        }
    }
}

/// Adds the datagram's messages to `answers`, and tells whether it ends a dump.
fn read_datagram(mut datagram: &[u8], answers: &mut Vec<DefaultMessage>) -> io::Result<bool> {
    while !datagram.is_empty() {
        let message = NetlinkMessage::deserialize(datagram).map_err(io::Error::other)?;
        match message.payload {
            NetlinkPayload::Done(_) => return Ok(true),
            NetlinkPayload::Error(error) => return Err(error.to_io()),
            NetlinkPayload::InnerMessage(answer) => answers.push(answer),
            _ => {}
        }
        let padded_length = (message.header.length as usize).next_multiple_of(4);
        datagram = datagram.get(padded_length..).unwrap_or_default();
    }
    Ok(false)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(kind: u16, body: &[u8]) -> Vec<u8> {
        let mut bytes = (16 + body.len() as u32).to_ne_bytes().to_vec();
        bytes.extend(kind.to_ne_bytes());
        bytes.resize(16, 0);
        bytes.extend(body);
        bytes
    }

    #[test]
    fn a_refusal_keeps_the_kernels_errno() {
        for errno in [libc::ENOENT, libc::EOPNOTSUPP, libc::ETIMEDOUT] {
            let body = [&(-errno).to_ne_bytes()[..], &message(GET_RAW_QP, &[])].concat();
            let refusal = message(libc::NLMSG_ERROR as u16, &body);
            let error = read_datagram(&refusal, &mut Vec::new()).unwrap_err();
            assert_eq!(error.raw_os_error(), Some(errno));
        }
    }

    #[test]
    fn each_message_of_a_datagram_is_read_and_a_cut_one_is_an_error() {
        let remote = |qpn: u32| {
            [
                &8u16.to_ne_bytes()[..],
                &REMOTE_QPN.to_ne_bytes(),
                &qpn.to_ne_bytes(),
            ]
            .concat()
        };
        let datagram = [message(GET_QP, &remote(7)), message(GET_QP, &remote(9))].concat();
        let mut answers = Vec::new();
        assert!(!read_datagram(&datagram, &mut answers).unwrap());
        let numbers = answers
            .iter()
            .map(|answer| attribute(answer, REMOTE_QPN, parse_u32).unwrap());
        assert_eq!(Vec::from_iter(numbers), [7, 9]);
        assert!(read_datagram(&datagram[..datagram.len() - 1], &mut answers).is_err());
    }
}
