//! Puts a checkpoint's matrices on a device, in the formats that were asked for.

use tacho_kernels::Device;
use tacho_kernels::formats::{Format, Layout, Quantised, Rows};

use crate::Quant;
use crate::checkpoint::{Loader, Role, Tensor};
use crate::error::Result;

/// What matrices of floats are made into. `None` leaves them as they are.
#[derive(Clone, Copy)]
pub(crate) struct Formats {
    /// The embedding and the head, which lose the most by rounding.
    pub outer: Option<Format>,
    pub inner: Option<Format>,
}

pub(super) struct DeviceLoader<'a, D> {
    pub device: &'a mut D,
    pub formats: Formats,
}

impl Formats {
    pub fn of(quant: Quant) -> Formats {
        match quant {
            Quant::None => Formats { outer: None, inner: None },
            Quant::Q8_0 => Formats { outer: Some(Format::Q8_0), inner: Some(Format::Q8_0) },
            Quant::Q4_0 => Formats { outer: Some(Format::Q8_0), inner: Some(Format::Q4_0) },
        }
    }

    /// A matrix stays as it is if it is quantised already, or its rows are not whole blocks.
    pub fn apply(self, stored: Layout, role: Role) -> Layout {
        let asked = match role {
            Role::Table | Role::Head => self.outer,
            Role::Layer | Role::Experts(_) => self.inner,
            Role::Exact => None,
        };
        let applies = |format: &Format| {
            !stored.format.is_quantised() && stored.width.is_multiple_of(format.unit().0)
        };
        Layout { format: asked.filter(applies).unwrap_or(stored.format), ..stored }
    }
}

impl<D: Device> Loader for DeviceLoader<'_, D> {
    type Matrix = D::Matrix;
    type Vector = D::Vector;

    fn matrix(&mut self, parts: &[Tensor], role: Role) -> Result<D::Matrix> {
        let in_format =
            |part: &Tensor| Quantised(part.clone(), self.formats.apply(part.layout(), role).format);
        let parts = parts.iter().map(in_format).collect::<Vec<_>>();
        Ok(self.device.matrix(&parts.iter().map(|part| part as &dyn Rows).collect::<Vec<_>>())?)
    }

    fn vector(&mut self, values: impl FnOnce() -> Result<Vec<f32>>) -> Result<D::Vector> {
        Ok(self.device.vector(&values()?)?)
    }
}
