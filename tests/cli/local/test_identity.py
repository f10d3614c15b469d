from farm.cli.local import identity
from farm.cli.local.folder import Folder


def test_a_server_gives_up_the_port_that_is_chosen_for_the_api(tmp_path):
    folder = Folder(tmp_path)
    first = identity.load(folder)
    api_port = first.ports["postgres"]

    second = identity.load(folder, api_port)

    assert api_port not in second.ports.values()
    assert second.ports.keys() == first.ports.keys()
    assert second.admin_key == first.admin_key
