//! Kernel memory as bytes, whatever provides them.

use std::fmt;
use std::ops::{Add, Sub};

use bytes::Buf;

use super::{Field, PageSize, Platform};

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct KernelAddress(pub u64);

impl KernelAddress {
    pub fn is_null(self) -> bool {
        self.0 == 0
    }

    pub fn non_null(self) -> Option<Self> {
        (!self.is_null()).then_some(self)
    }
}

// Addresses come from memory that may have been freed, so arithmetic on them wraps.
impl Add<u64> for KernelAddress {
    type Output = Self;

    fn add(self, bytes: u64) -> Self {
        Self(self.0.wrapping_add(bytes))
    }
}

impl Add<Field> for KernelAddress {
    type Output = Self;

    fn add(self, field: Field) -> Self {
        self + u64::from(field.offset)
    }
}

/// Goes from a member to the struct that holds the member.
impl Sub<Field> for KernelAddress {
    type Output = Self;

    fn sub(self, field: Field) -> Self {
        Self(self.0.wrapping_sub(field.offset.into()))
    }
}

impl fmt::Debug for KernelAddress {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:#x}", self.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span {
    pub address: KernelAddress,
    pub len: usize,
}

/// Why memory could not be read. These errors end up in traces, so they name no address.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum ReadError {
    #[error("the address is not RAM")]
    NotRam,
    #[error("the memory is not mapped")]
    Unmapped,
    /// A reader holds on to pages of a queue, and another queue has its address and number now.
    #[error("another queue has taken its place")]
    Replaced,
    /// A crash dump lacks the page; the text says why.
    #[error("{0}")]
    NotInDump(&'static str),
    /// The memory was read, but makes no sense: it was freed or changed meanwhile, or the layout is
    /// wrong.
    #[error("{0}")]
    Implausible(&'static str),
}

pub type ReadResult<T> = Result<T, ReadError>;

pub trait KernelMemory {
    /// The architecture and the page size of the kernel that this memory belongs to.
    fn platform(&self) -> Platform;

    fn read(&self, address: KernelAddress, into: &mut [u8]) -> ReadResult<()>;

    /// Reads each span, in order, into the next bytes of `into`, which must hold them all.
    fn read_batch(&self, spans: &[Span], mut into: &mut [u8], results: &mut Vec<ReadResult<()>>) {
        for span in spans {
            let (bytes, rest) = into.split_at_mut(span.len);
            results.push(self.read(span.address, bytes));
            into = rest;
        }
    }

    /// Reads unsigned members of the struct at `base`.
    fn read_fields(
        &self,
        base: KernelAddress,
        fields: &[Field],
        into: &mut [u64],
    ) -> ReadResult<()> {
        if let ([field], [value]) = (fields, &mut *into) {
            *value = 0;
            return self.read(
                base + *field,
                &mut bytemuck::bytes_of_mut(value)[..field.width()],
            );
        }
        let starts = fields.iter().map(|field| field.offset as usize);
        let ends = fields
            .iter()
            .map(|field| field.offset as usize + field.width());
        let start = starts.min().unwrap_or(0);
        let end = ends.max().unwrap_or(0);
        if end - start > NEARBY {
            for (field, value) in fields.chunks(1).zip(into.chunks_mut(1)) {
                self.read_fields(base, field, value)?;
            }
            return Ok(());
        }
        // The window has room to load a whole word at the last member, which is quicker than a copy.
        let mut window = [0; NEARBY + 8];
        self.read(base + start as u64, &mut window[..end - start])?;
        for (value, field) in into.iter_mut().zip(fields) {
            let word = (&window[field.offset as usize - start..]).get_u64_le();
            *value = word & (u64::MAX >> (64 - 8 * field.width()));
        }
        Ok(())
    }

    /// Says that the next visit to this object will read an aligned word at this point, though the
    /// present visit does not.
    fn announce_next_read(&self, _: KernelAddress) {}

    /// Reads the aligned word at each address. Returns the indexes of the words that are known not
    /// to have been read. An unmapped word may instead read as zero, as freed memory may.
    fn gather(&self, addresses: &[u64], words: &mut [u64]) -> Vec<usize> {
        let mut failed = Vec::new();
        for (index, (address, word)) in addresses.iter().zip(words).enumerate() {
            let into = bytemuck::bytes_of_mut(word);
            if self.read(KernelAddress(*address), into).is_err() {
                failed.push(index);
            }
        }
        failed
    }
}

/// Members that lie within this many bytes are read together, and so at nearly one instant.
const NEARBY: usize = 384;

impl dyn KernelMemory + '_ {
    pub fn array<const N: usize>(&self, address: KernelAddress) -> ReadResult<[u8; N]> {
        let mut bytes = [0; N];
        self.read(address, &mut bytes)?;
        Ok(bytes)
    }

    pub fn bytes(&self, address: KernelAddress, len: usize) -> ReadResult<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.read(address, &mut bytes)?;
        Ok(bytes)
    }

    pub fn be32(&self, address: KernelAddress) -> ReadResult<u32> {
        self.array(address).map(u32::from_be_bytes)
    }

    pub fn pointer(&self, address: KernelAddress) -> ReadResult<KernelAddress> {
        self.field(address, Field::new(0, 8)).map(KernelAddress)
    }

    /// The value of a pointer member. `None` if `base` or the member is null, or cannot be read.
    pub fn follow(&self, base: KernelAddress, field: Field) -> Option<KernelAddress> {
        self.pointer(base.non_null()? + field).ok()?.non_null()
    }

    pub fn pointers(&self, address: KernelAddress, count: usize) -> ReadResult<Vec<KernelAddress>> {
        let bytes = self.bytes(address, count * 8)?;
        let words = bytes.chunks_exact(8);
        Ok(words
            .map(|mut word| KernelAddress(word.get_u64_le()))
            .collect())
    }

    /// An unsigned member of the struct at `base`.
    pub fn field(&self, base: KernelAddress, field: Field) -> ReadResult<u64> {
        Ok(self.fields(base, [field])?[0])
    }

    pub fn optional(&self, base: KernelAddress, field: Option<Field>) -> ReadResult<Option<u64>> {
        field.map(|field| self.field(base, field)).transpose()
    }

    pub fn fields<const N: usize>(
        &self,
        base: KernelAddress,
        fields: [Field; N],
    ) -> ReadResult<[u64; N]> {
        let mut values = [0; N];
        self.read_fields(base, &fields, &mut values)?;
        Ok(values)
    }

    /// A C string of at most `limit` bytes.
    pub fn string(&self, address: KernelAddress, limit: usize) -> ReadResult<String> {
        // The string may end just before a page that is not there.
        let in_page = limit.min(PageSize::SMALLEST.rest(address.0) as usize);
        let mut bytes = self.bytes(address, in_page)?;
        if in_page < limit && !bytes.contains(&0) {
            bytes = self.bytes(address, limit)?;
        }
        let text = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
        Ok(String::from_utf8_lossy(text).into_owned())
    }

    /// The nodes of a `list_head` ring, without `head` itself.
    pub fn list(&self, head: KernelAddress, limit: usize) -> ReadResult<Vec<KernelAddress>> {
        let mut nodes = Vec::new();
        let mut next = self.pointer(head)?;
        while next != head {
            if nodes.len() == limit {
                return Err(ReadError::Implausible("a list does not end"));
            }
            nodes.push(next);
            next = self.pointer(next)?;
        }
        Ok(nodes)
    }
}
