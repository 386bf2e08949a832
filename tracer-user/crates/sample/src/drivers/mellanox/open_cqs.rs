//! The user CQs that are being read, so that QPs which share a CQ share its reader.

use std::cell::RefCell;
use std::rc::{Rc, Weak};

use qptrace_target::KernelAddress;
use rustc_hash::FxHashMap;

/// The readers, by the addresses of their CQs. A reader lasts while any QP holds it.
pub struct OpenCqs<Cq>(RefCell<FxHashMap<KernelAddress, Weak<Cq>>>);

impl<Cq> Default for OpenCqs<Cq> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

impl<Cq> OpenCqs<Cq> {
    /// The reader already open at `address`, or `cq` if there is none or the address was reused.
    pub fn share(&self, address: KernelAddress, cq: Cq, is_same: fn(&Cq, &Cq) -> bool) -> Rc<Cq> {
        let mut cqs = self.0.borrow_mut();
        let known = cqs.get(&address).and_then(Weak::upgrade);
        if let Some(known) = known.filter(|known| is_same(known, &cq)) {
            return known;
        }
        // Closed CQs are dropped only when the table would otherwise grow.
        if cqs.len() == cqs.capacity() {
            cqs.retain(|_, cq| cq.strong_count() > 0);
        }
        let cq = Rc::new(cq);
        cqs.insert(address, Rc::downgrade(&cq));
        cq
    }
}
