//! Special addresses are tested here alone, where nothing can be sent to them.

use std::net::Ipv4Addr;

use proptest::prelude::*;

use super::*;
use crate::util::testing::seeded;

const OWN: &str = "93.0.0.1";
const OWN_PORT: u16 = 20_000;

fn public() -> Policy {
    Policy { mode: NetworkMode::Public, ..Policy::default() }
}

fn list(rules: &[&str]) -> Policy {
    Policy {
        mode: NetworkMode::Allowlist,
        rules: rules.iter().map(|rule| rule.parse().unwrap()).collect(),
        denied: Vec::new(),
    }
}

#[test]
fn a_denial_wins_by_name_address_and_port_and_spares_a_host_at_the_same_address() {
    let denied = list(&["bad.example", "*.ads.example:443", "93.1.0.0/16"]).rules;
    for base in [public(), list(&["*.example", "93.0.0.0/8"])] {
        let policy = Policy { denied: denied.clone(), ..base };
        for (policies, denial) in
            [([&public(), &policy], Denial::Denied), ([&policy, &public()], Denial::AboveCeiling)]
        {
            check(policies, &[], |check| {
                let connect = |to: &str, names: &[&str]| {
                    let names: Vec<_> = names.iter().map(|it| it.to_string()).collect();
                    check.connection(to.parse().unwrap(), &names)
                };
                assert_eq!(check.lookup("bad.example"), Err(denial));
                assert_eq!(check.lookup("a.ads.example"), Ok(()));
                assert_eq!(connect("93.2.0.1:443", &["a.ads.example"]), Err(denial));
                assert_eq!(connect("93.2.0.1:80", &["a.ads.example"]), Ok(()));
                assert_eq!(connect("93.2.0.1:443", &["a.ads.example", "good.example"]), Ok(()));
                assert_eq!(connect("93.1.0.1:80", &["good.example"]), Err(denial));
                let to = "93.2.0.1:443".parse().unwrap();
                assert_eq!(check.check_claim("Bad.Example.", to), Err(denial));
                assert_eq!(check.check_claim("good.example", to), Ok(()));
            });
        }
    }
}

#[test]
fn a_placeholder_is_reached_only_by_its_own_name() {
    let to = SocketAddr::new(placeholder("a.example"), 443);
    check([&public(), &public()], &[], |check| {
        assert_eq!(check.connection(to, &["a.example".into()]), Ok(()));
        assert_eq!(check.connection(to, &["b.example".into()]), Err(Denial::NotPublic));
        assert_eq!(check.connection(to, &[]), Err(Denial::NotPublic));
    });
}

fn check<T>(
    policies: [&Policy; 2],
    allow_private: &[&str],
    ask: impl FnOnce(PolicyCheck) -> T,
) -> T {
    let allow_private: Vec<IpNet> = allow_private.iter().map(|it| it.parse().unwrap()).collect();
    let (own, own_ports) = ([OWN.parse().unwrap()], &HashSet::from([OWN_PORT]));
    ask(PolicyCheck {
        policies,
        allow_private: &allow_private,
        own_addresses: Some(&own),
        own_ports,
    })
}

/// Every way to write an IPv4 address that leads to it.
fn forms(v4: Ipv4Addr) -> [IpAddr; 3] {
    [v4.into(), v4.to_ipv6_mapped().into(), format!("64:ff9b::{v4}").parse().unwrap()]
}

/// From the standard library's view of things, which shares nothing with our table.
fn is_special(address: Ipv4Addr) -> bool {
    let [a, b, ..] = address.octets();
    address.is_loopback()
        || address.is_private()
        || address.is_link_local()
        || address.is_multicast()
        || address.is_documentation()
        || a == 0
        || a >= 240
        || a == 100 && b & 0xc0 == 64
}

fn near_special() -> impl Strategy<Value = Ipv4Addr> {
    let starts = vec![0, 10, 100, 127, 169, 172, 192, 224, 239, 255];
    let seconds = prop_oneof![any::<u8>(), prop::sample::select(vec![16, 31, 64, 127, 168, 254])];
    (prop::sample::select(starts), seconds, any::<u8>(), any::<u8>())
        .prop_map(|(a, b, c, d)| Ipv4Addr::new(a, b, c, d))
}

proptest! {
    #![proptest_config(proptest::test_runner::Config { cases: 2000, ..seeded() })]

    #[test]
    fn no_policy_of_a_callers_reaches_a_special_address(v4 in near_special(), port: u16) {
        let widest = list(&["0.0.0.0/0", "::/0", "a.example"]);
        for (address, policy) in forms(v4).into_iter().zip([&public(), &widest, &widest]) {
            let to = SocketAddr::new(address, port);
            let verdict = check([&public(), policy], &[], |it| it.connection(to, &["a.example".into()]));
            prop_assert!(!is_special(v4) || verdict.is_err());
            prop_assert_eq!(verdict.is_ok(), is_public(v4.into()));
        }
    }

    #[test]
    fn only_global_unicast_ipv6_is_public(first: u16, rest: u128) {
        let address = std::net::Ipv6Addr::from_bits(u128::from(first) << 112 | rest >> 16);
        prop_assert!(!is_public(address.into()) || first & 0xe000 == 0x2000);
    }
}

#[test]
fn metadata_services_and_the_host_itself_are_out_of_reach() {
    let reach = |address: &str, private: &[&str], port| {
        let to = SocketAddr::new(address.parse().unwrap(), port);
        check([&public(), &public()], private, |it| it.connection(to, &[]))
    };
    let closed = [
        "169.254.169.254",
        "100.100.100.200",
        "168.63.129.16",
        "192.0.0.192",
        "192.0.0.2",
        "fd00:ec2::254",
        "fe80::1",
        "ff02::1",
        "::1",
        "::",
        "::7f00:1",
        "2002:a00:1::",
        "2001::1",
        OWN,
    ];
    for address in closed {
        assert_eq!(reach(address, &[], 80), Err(Denial::NotPublic), "{address}");
    }
    for address in ["93.0.0.2", "172.32.0.1", "100.128.0.1", "2600::1"] {
        assert_eq!(reach(address, &[], OWN_PORT), Ok(()), "{address}");
    }
    assert_eq!(reach("::ffff:10.1.0.1", &["10.1.0.0/16"], 80), Ok(()));
    assert_eq!(reach("10.2.0.1", &["10.1.0.0/16"], 80), Err(Denial::NotPublic));
    for address in ["127.0.0.2", "0.0.0.0", "::ffff:127.0.0.1", OWN] {
        assert_eq!(reach(address, &["0.0.0.0/0"], 80), Ok(()));
        assert_eq!(reach(address, &["0.0.0.0/0"], OWN_PORT), Err(Denial::OwnListener));
    }
}

#[test]
fn a_list_allows_its_names_ranges_and_ports_and_the_ceiling_binds_it() {
    let (own, wide) = (list(&["a.example:443", "*.b.example", "93.1.0.0/16:22"]), public());
    let reach = |ceiling, to: &str, name: &str| {
        check([ceiling, &own], &[], |it| it.connection(to.parse().unwrap(), &[name.into()]))
    };
    for (to, name, allowed) in [
        ("93.0.0.2:443", "a.example", true),
        ("93.0.0.2:80", "a.example", false),
        ("93.0.0.2:443", "x.a.example", false),
        ("93.0.0.2:80", "x.y.b.example", true),
        ("93.0.0.2:80", "b.example", false),
        ("93.0.0.2:80", "evilb.example", false),
        ("93.1.2.3:22", "", true),
        ("93.1.2.3:23", "", false),
    ] {
        assert_eq!(reach(&wide, to, name).is_ok(), allowed, "{name} at {to}");
    }
    let ceiling = list(&["x.b.example"]);
    assert_eq!(reach(&ceiling, "93.0.0.2:80", "x.b.example"), Ok(()));
    assert_eq!(reach(&ceiling, "93.0.0.2:80", "y.b.example"), Err(Denial::AboveCeiling));
    assert_eq!(
        check([&wide, &list(&[])], &[], |it| it.lookup("a.example")),
        Err(Denial::NotListed)
    );
}
