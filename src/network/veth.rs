//! Builds a link in the present network namespace: a veth pair, with both ends there.
//!
//! runsc hands the guest every interface that has an address, and takes the address away from the
//! kernel. So the guest's end has one, and the gateway's is local by a route alone.

use std::fs;
use std::net::Ipv4Addr;

use anyhow::{Context, Result, ensure};
use nix::net::if_::if_nametoindex;
use rtnetlink::packet_route::link::{InfoData, InfoVeth};
use rtnetlink::packet_route::route::{RouteScope, RouteType};
use rtnetlink::{Handle, LinkUnspec, LinkVeth, RouteMessageBuilder};

use crate::wire::{GATEWAY, GUEST};

/// An interface's name, and a hardware address that is the same in every sandbox.
const GUEST_END: (&str, [u8; 6]) = ("eth0", [2, 0, 0, 0, 0, 2]);
const GATEWAY_END: (&str, [u8; 6]) = ("gateway", [2, 0, 0, 0, 0, 1]);
const PREFIX: u8 = 29;

/// The indexes of the two interfaces.
pub struct VethPair {
    pub guest: u32,
    pub gateway: u32,
}

impl VethPair {
    pub fn find() -> Result<Self> {
        Ok(Self { guest: if_nametoindex(GUEST_END.0)?, gateway: if_nametoindex(GATEWAY_END.0)? })
    }
}

/// Returns None if the link is there already.
pub fn build() -> Result<Option<VethPair>> {
    if if_nametoindex(GATEWAY_END.0).is_ok() {
        return Ok(None);
    }
    let is_up = |it: &nix::ifaddrs::InterfaceAddress| {
        it.flags.contains(nix::net::if_::InterfaceFlags::IFF_UP)
    };
    ensure!(!nix::ifaddrs::getifaddrs()?.any(|it| is_up(&it)), "the network namespace is in use");
    // A link-local address would make runsc take the gateway's end too.
    match fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1") {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
        result => result.context("switching off IPv6")?,
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    runtime.block_on(async {
        let (connection, handle, _) = rtnetlink::new_connection()?;
        tokio::spawn(connection);
        let ends = add_pair(&handle).await.context("making a veth pair")?;
        add_routes(&handle, &ends).await.context("setting up routes")?;
        Ok(Some(ends))
    })
}

async fn add_pair(handle: &Handle) -> Result<VethPair> {
    let peer = LinkUnspec::new_with_name(GUEST_END.0).address(GUEST_END.1.into()).build();
    let pair = LinkVeth::new(GATEWAY_END.0, GUEST_END.0).address(GATEWAY_END.1.into());
    let pair = pair.set_info_data(InfoData::Veth(InfoVeth::Peer(peer)));
    handle.link().add(pair.build()).execute().await?;
    for name in ["lo", GUEST_END.0, GATEWAY_END.0] {
        handle.link().set(LinkUnspec::new_with_name(name).up().build()).execute().await?;
    }
    VethPair::find()
}

async fn add_routes(handle: &Handle, ends: &VethPair) -> Result<()> {
    handle.address().add(ends.guest, GUEST.into(), PREFIX).execute().await?;
    let through = |index| RouteMessageBuilder::<Ipv4Addr>::new().output_interface(index);
    let local = through(if_nametoindex("lo")?).kind(RouteType::Local).scope(RouteScope::Host);
    for route in [
        through(ends.guest).gateway(GATEWAY),
        through(ends.gateway).destination_prefix(GUEST, 32).scope(RouteScope::Link),
        local.destination_prefix(GATEWAY, 32).table_id(libc::RT_TABLE_LOCAL.into()),
    ] {
        handle.route().add(route.build()).execute().await?;
    }
    for (index, address, hardware) in
        [(ends.guest, GATEWAY, GATEWAY_END.1), (ends.gateway, GUEST, GUEST_END.1)]
    {
        handle
            .neighbours()
            .add(index, address.into())
            .link_layer_address(&hardware)
            .execute()
            .await?;
    }
    Ok(())
}
