//! The kernel's list of one process's objects, and what kind each is. No header has DEVX's structs,
//! so they are known by their contents.

use qptrace_target::{KernelAddress, KernelMemory, ReadResult};
use qptrace_trace::Qpn;
use rustc_hash::FxHashSet;

use super::DevxFields;
use crate::rdma::ring_buffer::be32;

/// A walk ends after this many objects of one process on one device.
const MAX_OBJECTS: usize = 1 << 18;
// These are the firmware's commands that make an object.
const CREATE_CQ: u64 = 0x400;
const CREATE_QP: u64 = 0x500;
const CREATE_DCT: u64 = 0x710;
/// The length and the opcode of the command that destroys a buffer.
const DESTROY_UMEM: [u8; 6] = [16, 0, 0, 0, 0x0a, 0x0a];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Qp(Qpn),
    DcTarget(Qpn),
    Cq(u32),
    /// A CQ that was made through verbs, or another object that begins as such a CQ does.
    VerbsCq,
    /// A registered buffer. The firmware knows it by `id`.
    Buffer {
        umem: KernelAddress,
        id: u32,
    },
    Other,
}

/// An entry of the list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    pub uobject: KernelAddress,
    pub object: KernelAddress,
    /// The `ib_uobject` of the next entry.
    pub older: KernelAddress,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Object {
    pub uobject: KernelAddress,
    pub address: KernelAddress,
    pub kind: Kind,
}

#[derive(Clone, Copy)]
pub struct ObjectList {
    pub fields: DevxFields,
    pub device: KernelAddress,
    /// The process's `ib_ucontext`.
    pub context: KernelAddress,
}

pub struct Walk {
    /// The newest object comes first.
    pub nodes: Vec<Node>,
    /// The list's head, as if it were an object. `None` if the walk did not come round.
    pub head: Option<KernelAddress>,
    pub is_too_long: bool,
}

impl ObjectList {
    /// Reads an entry. Also returns whether the entry is one of the process's objects, which the
    /// list's head is not.
    pub fn node(
        &self,
        memory: &dyn KernelMemory,
        uobject: KernelAddress,
    ) -> ReadResult<(Node, bool)> {
        let fields = &self.fields;
        let members = memory.fields(uobject, [fields.context, fields.object, fields.next])?;
        let [context, object, next] = members.map(KernelAddress);
        let node = Node {
            uobject,
            object,
            older: next - fields.next,
        };
        Ok((node, context == self.context))
    }

    /// Goes round the whole list, from any of its objects.
    pub fn walk(&self, memory: &dyn KernelMemory, start: KernelAddress) -> Walk {
        let mut nodes = Vec::new();
        let mut heads = Vec::new();
        let mut seen = FxHashSet::default();
        let mut next = start;
        while seen.len() < MAX_OBJECTS {
            let is_new = seen.insert(next);
            if !is_new {
                break;
            }
            let Ok((node, is_object)) = self.node(memory, next) else {
                break;
            };
            if is_object {
                nodes.push(node);
            } else {
                heads.push((next, nodes.len()));
            }
            next = node.older;
        }
        if let Some(&(_, objects_before_head)) = heads.first() {
            nodes.rotate_left(objects_before_head);
        }
        let head = match heads[..] {
            [(head, _)] if next == start => Some(head),
            _ => None,
        };
        Walk {
            nodes,
            head,
            is_too_long: seen.len() == MAX_OBJECTS,
        }
    }

    /// A DEVX object begins with its device, and then has its number under the command that made
    /// it. A buffer begins with its PCI function and its `ib_umem`, and soon has its destroy
    /// command.
    fn kind(
        &self,
        memory: &dyn KernelMemory,
        uobject: KernelAddress,
        address: KernelAddress,
    ) -> Option<Kind> {
        let bytes = memory.array::<48>(address.non_null()?).ok()?;
        let word = |at: usize| Some(u64::from_le_bytes(*bytes[at..].first_chunk()?));
        let first = word(0)?;
        let second = word(8)?;
        if first != self.device.0 {
            let mut offsets = (16..=32).step_by(4);
            let command = offsets.find(|at| bytes[*at..].starts_with(&DESTROY_UMEM))?;
            return Some(Kind::Buffer {
                umem: KernelAddress(second),
                id: be32(&bytes, command + 12),
            });
        }
        match second >> 32 {
            CREATE_QP => Some(Kind::Qp(Qpn(second as u32))),
            CREATE_DCT => Some(Kind::DcTarget(Qpn(second as u32))),
            CREATE_CQ => Some(Kind::Cq(second as u32)),
            _ => (second == uobject.0).then_some(Kind::VerbsCq),
        }
    }

    pub fn object(&self, memory: &dyn KernelMemory, node: &Node) -> Object {
        Object {
            uobject: node.uobject,
            address: node.object,
            kind: self
                .kind(memory, node.uobject, node.object)
                .unwrap_or(Kind::Other),
        }
    }

    /// Whether the process still has the object. Freed memory may keep its contents, but the kernel
    /// clears the pointer to it first.
    pub fn has(&self, memory: &dyn KernelMemory, object: &Object) -> bool {
        let members = memory.fields(object.uobject, [self.fields.context, self.fields.object]);
        members == Ok([self.context.0, object.address.0])
            && self
                .kind(memory, object.uobject, object.address)
                .unwrap_or(Kind::Other)
                == object.kind
    }
}
