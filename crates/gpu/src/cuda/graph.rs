//! Launches that are captured from a stream once, and replayed as a CUDA graph.

use std::ptr::null_mut;
use std::sync::Arc;

use tenstow_core::memory::Stream;
use tenstow_core::{Recording, Result, lock};

use super::device::{CAPTURE, CudaDevice};
use super::libraries::{call, fetch};

/// `CU_STREAM_CAPTURE_MODE_RELAXED`, which leaves all threads free to allocate and to load code meanwhile.
const RELAXED: u32 = 2;

/// An instantiated graph.
pub(super) struct Graph {
    handle: usize,
    device: Arc<CudaDevice>,
}

impl Graph {
    /// Captures what `launches` puts on the recording stream. Other sessions go on using the compute stream.
    pub fn capture(device: &Arc<CudaDevice>, launches: &mut dyn FnMut() -> Result<()>) -> Result<Self> {
        let (stream, _alone) = (device.stream(Stream::Recording), lock(&CAPTURE));
        // SAFETY: the stream is live and is captured by this thread alone. The capture is ended whatever happens, and its
        // graph is destroyed after its last use: an instance is a copy.
        device.enter(|cuda| unsafe {
            call!(cuda, cuStreamBeginCapture_v2(stream, RELAXED))?;
            let (launched, mut graph) = (launches(), 0);
            call!(cuda, cuStreamEndCapture(stream, &mut graph))?;
            let handle = launched.and_then(|()| fetch!(cuda, cuGraphInstantiate_v2(graph, null_mut(), null_mut(), 0)));
            let _ = call!(cuda, cuGraphDestroy(graph));
            Ok(Self { handle: handle?, device: Arc::clone(device) })
        })
    }
}

impl Recording for Graph {
    unsafe fn replay(&self) -> Result<()> {
        let stream = self.device.stream(Stream::Compute);
        // SAFETY: the graph is live, and by the caller's contract so are its kernels and their memory.
        self.device.enter(|cuda| unsafe { call!(cuda, cuGraphLaunch(self.handle, stream)) })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is live, and the driver lets a launch of it finish first.
        let _ = self.device.enter(|cuda| unsafe { call!(cuda, cuGraphExecDestroy(self.handle)) });
    }
}
