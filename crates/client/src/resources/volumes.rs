//! Host volumes, their claims and their data.

use std::io::Read;

use drover_model::{ClaimId, NodeId, VolumeId};
use drover_wire::volume::{
    ClaimListQuery, DeleteVolumeQuery, HostVolume, HostVolumeDetail, MoveRequest, VolumeClaim, VolumeListQuery,
    VolumeMove, VolumeReceipt, VolumeRequest,
};

use super::{Ack, Base, join};
use crate::request::OCTET_STREAM;
use crate::{Client, Download, Method, Query, Result, WriteRequest};

impl Client {
    /// Host volumes and claims.
    pub fn volumes(&self) -> Volumes<'_> {
        Volumes(Base::new(self, "/v1"))
    }

    /// One host volume.
    pub fn volume(&self, volume: VolumeId) -> Volume<'_> {
        Volume(Base::new(self, join("/v1/volume/host", volume)))
    }
}

/// Host volumes and claims.
#[derive(Debug, Clone)]
pub struct Volumes<'a>(Base<'a>);

impl Volumes<'_> {
    /// Lists volumes.
    pub fn list(&self, query: VolumeListQuery) -> Query<Vec<HostVolume>> {
        self.0.get("/volumes").with(query)
    }

    /// Makes a volume on a node, or changes one.
    pub fn create(&self, request: &VolumeRequest) -> WriteRequest<VolumeReceipt> {
        self.0.put("/volume/host/create", request)
    }

    /// Offers a directory that a node has already as a volume.
    pub fn register(&self, request: &VolumeRequest) -> WriteRequest<VolumeReceipt> {
        self.0.put("/volume/host/register", request)
    }

    /// Lists the ties between groups and their data.
    pub fn claims(&self) -> Query<Vec<VolumeClaim>, ClaimListQuery> {
        self.0.get("/volumes/claims")
    }

    /// Lets the next allocation start without the claimed data.
    pub fn delete_claim(&self, id: ClaimId) -> WriteRequest<Ack> {
        self.0.delete(&join("/volumes/claim", id))
    }
}

/// One host volume.
#[derive(Debug, Clone)]
pub struct Volume<'a>(Base<'a>);

impl Volume<'_> {
    /// The volume, with what uses it.
    pub fn get(&self) -> Query<HostVolumeDetail> {
        self.0.get("")
    }

    /// Deletes the volume, with its data unless it was registered.
    pub fn delete(&self) -> WriteRequest<Ack, DeleteVolumeQuery> {
        self.0.delete("")
    }

    /// Starts moving the volume to another node.
    pub fn start_move(&self, to: NodeId) -> WriteRequest<VolumeMove> {
        self.0.put("/move", &MoveRequest { node_id: Some(to) })
    }

    /// How the volume's latest move stands.
    pub fn move_progress(&self) -> Query<VolumeMove> {
        self.0.get("/move")
    }

    /// Cancels the volume's move.
    pub fn cancel_move(&self) -> WriteRequest<Ack> {
        self.0.delete("/move")
    }

    /// Reads the volume's files as a tar archive.
    pub fn export(&self) -> Result<Download> {
        self.0.call(Method::GET, "/export").download()
    }

    /// Fills an empty volume from a tar archive. A dry run goes first, so that a refusal does not wait for the upload.
    pub fn import(&self, archive: &mut dyn Read) -> Result<()> {
        let call = self.0.call(Method::PUT, "/import");
        call.clone().param("dry_run", true).content(OCTET_STREAM, Vec::new()).download()?;
        self.0.client.transport.upload(&call, archive).map(drop)
    }
}
