import hashlib
import json

import pytest
from google.protobuf import json_format
from in_toto_attestation.predicates.provenance.v1.provenance_pb2 import Provenance
from in_toto_attestation.v1 import statement_pb2
from in_toto_attestation.v1.resource_descriptor import ResourceDescriptor
from in_toto_attestation.v1.statement import Statement
from msgspec.structs import replace

from foundry_git.plan.kinds.checkpoint import CheckpointApproved
from tests.lineage.support import RUNS, SIGNED


@pytest.mark.slow
def test_in_totos_own_bindings_accept_the_statement(world):
    text = world.foundry("attest", "fix").stdout
    Statement.copy_from_pb(json_format.Parse(text, statement_pb2.Statement())).validate()
    statement = json.loads(text)
    assert statement["predicateType"] == "https://slsa.dev/provenance/v1"
    provenance = json_format.ParseDict(statement["predicate"], Provenance())
    inputs, evidence = provenance.build_definition.resolved_dependencies, provenance.run_details
    for descriptor in (*inputs, *evidence.byproducts):
        ResourceDescriptor.copy_from_pb(descriptor).validate()
    assert [item.name for item in evidence.byproducts] == [
        "test/test",
        "approval/review",
        "output/test/built.txt",
    ]
    assert inputs[0].digest["gitCommit"] == world.oid("base")
    assert [(subject["name"], subject["digest"]) for subject in statement["subject"]] == [
        ("commit", {"gitCommit": world.oid("fixed")}),
        (
            "built.txt",
            {
                "sha256": hashlib.sha256(b"fix\n").hexdigest(),
                "gitBlob": world.oid("fixed:change.txt"),
            },
        ),
    ]


@pytest.mark.slow
def test_a_fresh_clone_makes_the_same_statement(world):
    world.accepted("main", RUNS, "refs/foundry/artifacts/*")
    clone = world.clone("fresh", "--depth=1")
    assert "--remote" in clone.error("attest", "fix")["hint"]
    assert clone.json("attest", "fix", "--remote", "origin") == world.json("attest", "fix")


def test_nothing_is_attested_before_landing(world):
    world.ask("early")
    assert "has not yet landed" in world.error("attest", "early")["message"]


@pytest.mark.slow
def test_the_signer_is_attested_and_a_forgery_is_not(signed):
    approval = signed.json("attest", "fix")["predicate"]["runDetails"]["byproducts"][1]
    assert approval["annotations"]["signer"] == "listed@example.com"
    signed.alter("fix", CheckpointApproved, lambda fact: replace(fact, signature="junk"))
    assert signed.error("attest", "fix")["code"] == "GATE_FAILED"


@pytest.mark.slow
def test_a_run_with_no_work_takes_the_signers_of_its_own_commit(signed):
    signed.profile(SIGNED)
    signed.commit({".foundry/allowed_signers": signed.signer_line("stranger")})
    signed.administer()
    signed.git("config", "user.signingkey", "../stranger")
    signed.land("release", approving=["--sign"])
    assert "stranger@example.com" in signed.foundry("attest", "release").stdout
